"""A video, whose units are its groups of sampled frames."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.media.data_urls import FRAME_LIST
from triptych.media.headers import FrameClock, VideoHeader
from triptych.models.encoders.image import BYTES_PER_RESIZED_PIXEL, BYTES_PER_TOWER_PIXEL
from triptych.models.encoders.placeholders import SampledVideo
from triptych.models.encoders.video import Frame, VideoEncoder
from triptych.multimodal.audio import AudioProcessor, check_duration
from triptych.multimodal.item import MediaItem, Pixels, TowerInput, Units
from triptych.multimodal.keys import CacheKeys, frames_key, revised_image_key
from triptych.multimodal.processor import MediaProcessor, ReadStore
from triptych.protocol.processor_options import merged, without_sampling
from triptych.rpc.admission import Reservation

FEWER_FRAMES = "Lower fps or num_frames in mm_processor_kwargs"
# A reader's call decodes no more than this, so that the tower starts soon and few frames are held.
GROUPS_AT_ONCE = 8
FRAME_PIXELS_AT_ONCE = 2**25  # sixteen frames of 1080p
BYTES_PER_FRAME_PIXEL = 12  # as it arrives from the reader, as an array, and as two tensors


class VideoProcessor(MediaProcessor):
    """Decodes in a reader, which opens the file once for all of its frames.

    A unit's key is known without decoding, so a unit in the embedding store is never decoded.
    """

    async def measure(self, memory: Reservation) -> list[MediaItem]:
        """Its frames, and then any parts of its audio."""
        is_list = self.data.startswith(FRAME_LIST.encode())
        kind = "frame_list:FrameList" if is_list else "file:VideoFile"
        self.reader_class = f"triptych.media.video.{kind}"
        header: VideoHeader = await self.reader.call("header")
        check_duration(header.seconds, self.context.settings.max_video_seconds, "video")
        heard = []
        if self.file.resolution.use_audio_in_video and header.has_audio:
            audio = AudioProcessor(self.context, replace(self.file, pages="1-"), self.data)
            heard = await audio.measure(memory)
        heard_tokens = sum(len(part.placeholders.token_ids) for part in heard)
        return [await self.context.run(self._item, header, heard_tokens), *heard]

    def known_keys(self, units: Units) -> list[bytes]:
        return [revised_image_key(key, 1) for key in self._unchecked_keys(units)]

    def portions(self, units: Units) -> Iterator[Units]:
        group_pixels = self._encoder.frames_per_group * math.prod(units.item.size)
        count = max(1, min(GROUPS_AT_ONCE, FRAME_PIXELS_AT_ONCE // group_pixels))
        for start in range(0, len(units.indices), count):
            yield replace(units, indices=units.indices[start : start + count])

    def memory_bytes(self, units: Units) -> int:
        for_each_frame = (
            BYTES_PER_FRAME_PIXEL * math.prod(units.item.size)
            + BYTES_PER_RESIZED_PIXEL * self._encoder.largest_frame_pixels(self._video)
            + BYTES_PER_TOWER_PIXEL * math.prod(self._video.resized)
        )
        return len(units.indices) * self._encoder.frames_per_group * for_each_frame

    async def pixels(self, units: Units, read_store: ReadStore) -> list[tuple[bytes, TowerInput]]:
        keys = self.known_keys(units)
        inputs = await self.context.run(lambda: {key: read_store(key) for key in set(keys)})
        described = zip(keys, self._unchecked_keys(units), self._groups(units), strict=True)
        missing = {key: (older, group) for key, older, group in described if inputs[key] is None}
        decoded = await self._decode([group for _, group in missing.values()]) if missing else {}

        def input_of(key: bytes) -> TowerInput:
            if (stored := inputs[key]) is not None:
                return stored
            unchecked_key, group = missing[key]
            if (stored := read_store(unchecked_key)) is not None:
                return stored
            try:
                tile = self._encoder.preprocess([decoded[number] for number in group], self._video)
            except ValueError as error:  # how processors refuse a size
                raise InvalidRequest(f"its frames cannot be preprocessed: {error}") from None
            images, normalisation = self.context.family.images, self._encoder.normalisation
            return Pixels(images, [tile], normalisation, self._store_key(key), units.item.size)

        made = {key: await self.context.run(input_of, key) for key in inputs}
        return [(key, made[key]) for key in keys]

    async def _decode(self, groups: list[tuple[int, ...]]) -> dict[int, Frame]:
        numbers = sorted({number for group in groups for number in group})
        return dict(zip(numbers, await self.reader.call("frames", numbers), strict=True))

    def _groups(self, units: Units) -> list[tuple[int, ...]]:
        """The numbers in the file of each unit's frames."""
        return [self._every_group[index] for index in units.indices]

    @cached_property
    def _every_group(self) -> list[tuple[int, ...]]:
        """Not at `measure`, since a family may need torch for it."""
        groups = self._encoder.groups(self._video)
        return [tuple(map(self._clock.frame_for, group)) for group in groups]

    def _unchecked_keys(self, units: Units) -> list[bytes]:
        """Under these a store may hold damaged frames, so they count only once those decode."""
        return [frames_key(f"{self._key} {group}", units.scope) for group in self._groups(units)]

    def _item(self, header: VideoHeader, heard_tokens: int) -> MediaItem:
        self._clock, options = FrameClock(header), self.file.resolution.video_options
        if budget := self.file.most_tokens:
            options = self._fitted(options, self._clock.header, max(1, budget - heard_tokens))
        self._encoder = self._encoder_with(options)
        self._video = video = self._sample(self._encoder, self._clock.header)
        file_key = CacheKeys(self.data).of(pb.Image())
        # It covers all that changes a frame's pixels, but which frame it is.
        self._key = f"{file_key} {self._encoder.pixels_digest} {video.resized}{header.corrections}"
        key = hashlib.sha256(f"{self._key} {video.indices}".encode()).hexdigest()
        message = pb.Image(modality=pb.MODALITY_VIDEO, processor_options=options)
        placeholders = self._encoder.expand(video)
        return MediaItem(self, message, placeholders, key, header.size, placeholders.tiles)

    def _encoder_with(self, options: pb.ProcessorOptions) -> VideoEncoder:
        return self.context.family.encoder_of(VideoEncoder).with_options(options)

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
        encoder = self._encoder_with(options)
        if self._share_that_fits(encoder, header, budget) < 1:
            options = merged(options, encoder.economical_options())
            encoder = self._encoder_with(options)
        count = encoder.count_frames(header)
        while count > 1 and (share := self._share_that_fits(encoder, header, budget)) < 1:
            count = max(1, int(count * share))
            options = merged(without_sampling(options), pb.ProcessorOptions(num_frames=count))
            encoder = self._encoder_with(options)
        return options

    def _share_that_fits(self, encoder: VideoEncoder, header: VideoHeader, budget: int) -> float:
        limits = self.context.settings
        if (count := encoder.count_frames(header)) > limits.max_video_frames:
            return limits.max_video_frames / count
        video = encoder.sample(header)
        by_pixels = limits.max_video_pixels / (len(video.indices) * math.prod(video.resized))
        if (share := min(by_pixels, budget / encoder.count_rows(video))) < 1:
            return share
        return budget / len(encoder.expand(video).token_ids)  # with its timestamps

    def _sample(self, encoder: VideoEncoder, header: VideoHeader) -> SampledVideo:
        limits = self.context.settings
        width, height = header.size
        if width * height > limits.max_image_pixels:
            raise InvalidRequest(
                f"its frames have {width} x {height} pixels, over the limit of "
                f"{limits.max_image_pixels} (--max-image-pixels)"
            )
        if (count := encoder.count_frames(header)) > limits.max_video_frames:
            raise InvalidRequest(
                f"{count} of its frames would be sampled, over the limit of "
                f"{limits.max_video_frames} (--max-video-frames). {FEWER_FRAMES}"
            )
        video = encoder.sample(header)
        if (pixels := len(video.indices) * math.prod(video.resized)) > limits.max_video_pixels:
            raise InvalidRequest(
                f"its sampled frames would be resized to {pixels} pixels in all, over the limit of "
                f"{limits.max_video_pixels} (--max-video-pixels). {FEWER_FRAMES}"
            )
        return video
