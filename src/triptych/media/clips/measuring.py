"""Works out a video's or a sound's tokens within the limits."""

import asyncio
import hashlib
import math

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.media.clips.reading import count_samples, read_audio_header, read_video_header
from triptych.media.expansion import ImageExpander, SampledVideo, VideoExpander
from triptych.media.loaded import CacheKeys, LoadedFrames, LoadedImage
from triptych.media.readers.frame_clock import FrameClock
from triptych.media.readers.headers import VideoHeader
from triptych.media.readers.pages import select_pages
from triptych.media.readers.pool import ReaderPool
from triptych.media.resolution import Resolution
from triptych.protocol.processor_options import merged, without_sampling
from triptych.settings import Limits

FEWER_FRAMES = "Lower fps or num_frames in mm_processor_kwargs"


class ClipMeasurer:
    """The step from a video's or a sound's file to its `LoadedImage`."""

    def __init__(self, family: ImageExpander, limits: Limits, readers: ReaderPool) -> None:
        self._family = family
        self._limits = limits
        self._readers = readers

    async def video(
        self, data: bytes, attachment: int, resolution: Resolution, budget: int | None
    ) -> list[LoadedImage]:
        """Its frames, and then any parts of its audio. With a `budget`, they are made to fit it."""
        header = await self._readers.call(read_video_header, data)
        _check_duration(header.seconds, self._limits.max_video_seconds, "--max-video-seconds")
        heard = []
        if resolution.use_audio_in_video and header.has_audio:
            heard = await self.audio(data, attachment, parts="1-")
        if budget:
            budget = max(1, budget - sum(len(part.expansion.token_ids) for part in heard))

        def measure() -> LoadedImage:
            clock, options = FrameClock(header), resolution.video_options
            if budget:
                options = self._fitted(options, clock.header, budget)
            family = self._family.video.with_options(options)
            video = self._sample(family, clock.header)
            expansion = family.expand(video)
            image = pb.Image(modality=pb.MODALITY_VIDEO, processor_options=options)
            file_key = CacheKeys(data).of(pb.Image())
            frames_key = f"{file_key} {family.pixels_digest} {video.resized}{header.corrections}"
            return LoadedImage(
                image,
                expansion,
                hashlib.sha256(f"{frames_key} {video.indices}".encode()).hexdigest(),
                data,
                attachment,
                size=header.size,
                separate_tiles=expansion.tiles,
                frames=LoadedFrames(video, clock, frames_key),
            )

        return [await asyncio.to_thread(measure), *heard]

    async def audio(self, data: bytes, attachment: int, parts: str = "") -> list[LoadedImage]:
        """The whole, or else these of the fewest equal `parts` that the model can hear."""
        family = self._family.audio
        header = await self._readers.call(read_audio_header, data)
        _check_duration(header.seconds, self._limits.max_audio_seconds, "--max-audio-seconds")
        rate = family.sampling_rate
        samples = await self._readers.call(count_samples, data, rate)
        count = math.ceil(samples / family.most_samples)
        if count > 1 and not parts:  # the processor would drop the rest without a word
            raise InvalidRequest(
                f"it lasts {samples / rate:.2f} s, but {self._family.title} hears at most "
                f"{family.most_samples / rate:g} s at a time. Send it in several parts"
            )
        if not family.count_rows(samples // count):
            raise InvalidRequest(f"it lasts {samples / rate:.3f} s, which is too short to hear")
        keys = CacheKeys(data)

        def measure(number: int) -> LoadedImage:
            span = range(samples * (number - 1) // count, samples * number // count)
            page = pb.Page(number=number) if count > 1 else None
            image = pb.Image(modality=pb.MODALITY_AUDIO, page=page)
            key = keys.of(image)
            if header.track:  # a store may hold the first track under the plain key
                key = hashlib.sha256(f"{key} track {header.track}".encode()).hexdigest()
            expansion = family.expand(family.count_rows(len(span)))
            return LoadedImage(image, expansion, key, data, attachment, samples=span)

        return await asyncio.to_thread(list, map(measure, select_pages(parts, count, count)))

    def _fitted(
        self, options: pb.ProcessorOptions, header: VideoHeader, budget: int
    ) -> pb.ProcessorOptions:
        """Options that keep a video within the limits and so many tokens, if any can.

        They go to the encoder, which therefore need not know of the budget.
        """
        if header.is_sampled:
            options = merged(
                without_sampling(options), pb.ProcessorOptions(num_frames=header.frames)
            )
        family = self._family.video.with_options(options)
        if self._share_that_fits(family, header, budget) < 1:
            options = merged(options, family.economical_options())
            family = self._family.video.with_options(options)
        count = family.count_frames(header)
        while count > 1 and (share := self._share_that_fits(family, header, budget)) < 1:
            count = max(1, int(count * share))
            options = merged(without_sampling(options), pb.ProcessorOptions(num_frames=count))
            family = self._family.video.with_options(options)
        return options

    def _share_that_fits(self, family: VideoExpander, header: VideoHeader, budget: int) -> float:
        limits = self._limits
        if (count := family.count_frames(header)) > limits.max_video_frames:
            return limits.max_video_frames / count
        video = family.sample(header)
        by_pixels = limits.max_video_pixels / (len(video.indices) * math.prod(video.resized))
        if (share := min(by_pixels, budget / family.count_rows(video))) < 1:
            return share
        return budget / len(family.expand(video).token_ids)  # with its timestamps

    def _sample(self, family: VideoExpander, header: VideoHeader) -> SampledVideo:
        limits = self._limits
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
