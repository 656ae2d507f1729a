"""Works out a video's or a sound's tokens within the limits, without decoding any frame."""

import asyncio
import hashlib
import math

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.media.expansion import ImageExpander, SampledVideo, VideoExpander
from triptych.media.loaded import CacheKeys, LoadedFrames, LoadedImage
from triptych.media.readers.clips import count_samples, read_audio_header, read_video_header
from triptych.media.readers.frame_clock import FrameClock
from triptych.media.readers.headers import VideoHeader
from triptych.media.readers.pool import ReaderPool
from triptych.settings import Limits

FEWER_FRAMES = "Lower fps or num_frames in mm_processor_kwargs"


class ClipMeasurer:
    """The step from a video's or a sound's file to its `LoadedImage`."""

    def __init__(self, family: ImageExpander, limits: Limits, readers: ReaderPool) -> None:
        self._family = family
        self._limits = limits
        self._readers = readers

    async def video(
        self, data: bytes, attachment: int, options: pb.ProcessorOptions
    ) -> LoadedImage:
        family = self._family.video.with_options(options)
        header = await self._readers.call(read_video_header, data)

        def measure() -> LoadedImage:
            video = self._sample(family, header)
            expansion = family.expand(video)
            image = pb.Image(modality=pb.MODALITY_VIDEO, processor_options=options)
            file_key = CacheKeys(data).of(pb.Image())
            frames_key = f"{file_key} {family.pixels_digest} {video.resized}"
            return LoadedImage(
                image,
                expansion,
                hashlib.sha256(f"{frames_key} {video.indices}".encode()).hexdigest(),
                data,
                attachment,
                size=header.size,
                separate_tiles=expansion.tiles,
                frames=LoadedFrames(video, FrameClock(header.times, header.fps), frames_key),
            )

        return await asyncio.to_thread(measure)

    async def audio(self, data: bytes, attachment: int) -> LoadedImage:
        family = self._family.audio
        header = await self._readers.call(read_audio_header, data)
        _check_duration(header.seconds, self._limits.max_audio_seconds, "--max-audio-seconds")
        rate = family.sampling_rate
        samples = await self._readers.call(count_samples, data, rate)
        if samples > family.most_samples:  # the processor would drop the rest without a word
            raise InvalidRequest(
                f"it lasts {samples / rate:.2f} s, but {self._family.title} hears at most "
                f"{family.most_samples / rate:g} s at a time. Send it in several parts"
            )
        if not (rows := family.count_rows(samples)):
            raise InvalidRequest(f"it lasts {samples / rate:.3f} s, which is too short to hear")

        def measure() -> LoadedImage:
            image = pb.Image(modality=pb.MODALITY_AUDIO)
            key = CacheKeys(data).of(image)
            return LoadedImage(image, family.expand(rows), key, data, attachment)

        return await asyncio.to_thread(measure)

    def _sample(self, family: VideoExpander, header: VideoHeader) -> SampledVideo:
        limits = self._limits
        _check_duration(header.seconds, limits.max_video_seconds, "--max-video-seconds")
        width, height = header.size
        if width * height > limits.max_image_pixels:
            raise InvalidRequest(
                f"its frames have {width} x {height} pixels, over the limit of "
                f"{limits.max_image_pixels} (--max-image-pixels)"
            )
        if (count := family.count_frames(header)) > limits.max_video_frames:
            raise InvalidRequest(
                f"{count} of its frames would be sampled, over the limit of "
                f"{limits.max_video_frames} (--max-video-frames). {FEWER_FRAMES}"
            )
        video = family.sample(header)
        if (pixels := len(video.indices) * math.prod(video.resized)) > limits.max_video_pixels:
            raise InvalidRequest(
                f"its sampled frames would be resized to {pixels} pixels in all, over the limit of "
                f"{limits.max_video_pixels} (--max-video-pixels). {FEWER_FRAMES}"
            )
        return video


def _check_duration(seconds: float, limit: float, flag: str) -> None:
    if seconds > limit:
        raise InvalidRequest(f"it lasts {seconds:.1f} s, over the limit of {limit:g} s ({flag})")
