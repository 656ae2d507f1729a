"""Cuts videos and sounds into units: each group of a video's frames, or a whole sound."""

import math
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from triptych.errors import InvalidRequest
from triptych.media.clips.reading import read_audio, read_frames
from triptych.media.expansion import SampledVideo, Tiling
from triptych.media.loaded import LoadedFrames, LoadedImage
from triptych.media.loader import ImageLoader
from triptych.models.clips.video import Frame, VideoFamily
from triptych.models.family import BYTES_PER_RESIZED_PIXEL, BYTES_PER_TOWER_PIXEL, Family
from triptych.runner.vision.inputs import Picture, Sound, TowerInput, frames_key, revised_image_key
from triptych_encoder.tiler import ImageUnits, Tiler

# A reader's call decodes no more than this, so that the tower starts soon and few frames are held.
GROUPS_AT_ONCE = 8
FRAME_PIXELS_AT_ONCE = 2**25  # sixteen frames of 1080p
BYTES_PER_FRAME_PIXEL = 12  # as it arrives from the reader, as an array, and as two tensors
BYTES_PER_SAMPLE = 200  # the feature extractor's windows overlap, and are complex doubles


class ClipCutter:
    """What the `Tiler` is for images. Decoding is in reader processes, and the rest on threads.

    A unit's key is known without decoding, so a unit in the embedding store is never decoded.
    """

    def __init__(self, family: Family, loader: ImageLoader, tiler: Tiler) -> None:
        self._family = family
        self._loader = loader
        self._tiler = tiler

    def known_keys(self, units: ImageUnits) -> list[bytes]:
        if not (frames := units.image.frames):
            return [units.key]
        return [revised_image_key(key, 1) for key in self._unchecked_keys(units, frames)]

    def portions(self, units: ImageUnits) -> Iterator[ImageUnits]:
        """Split the units into those that are cut together."""
        count = 1
        if units.image.frames:
            group_pixels = self._family.video.frames_per_group * math.prod(units.image.size)
            count = max(1, min(GROUPS_AT_ONCE, FRAME_PIXELS_AT_ONCE // group_pixels))
        for start in range(0, len(units.indices), count):
            yield replace(units, indices=units.indices[start : start + count])

    def cutting_bytes(self, units: ImageUnits) -> int:
        """The most memory that a portion takes, while it is being cut."""
        if not (frames := units.image.frames):
            return BYTES_PER_SAMPLE * self._family.audio.most_samples
        family = self._video_family(units.image)
        for_each_frame = (
            BYTES_PER_FRAME_PIXEL * math.prod(units.image.size)
            + BYTES_PER_RESIZED_PIXEL * family.largest_frame_pixels(frames.video)
            + BYTES_PER_TOWER_PIXEL * math.prod(frames.video.resized)
        )
        return len(units.indices) * family.frames_per_group * for_each_frame

    async def cut(self, units: ImageUnits) -> list[tuple[bytes, TowerInput]]:
        """Each unit's key and input."""
        keys = self.known_keys(units)
        inputs: dict[bytes, TowerInput] = {}
        inputs |= await self._loader.run(self._read_store, keys, units)
        if frames := units.image.frames:
            groups = zip(keys, self._groups(units, frames), strict=True)
            if missing := {key: group for key, group in groups if key not in inputs}:
                older = dict(zip(self._unchecked_keys(units, frames), keys, strict=True))
                wanted = [old for old, key in older.items() if key in missing]
                stored = await self._loader.run(self._read_store, wanted, units)
                inputs |= await self._cut_groups(units.image, frames.video, missing)
                inputs |= {older[old]: rows for old, rows in stored.items()}
        elif not inputs:
            inputs[units.key] = await self._cut_sound(units.image)
        return [(key, inputs[key]) for key in keys]

    def _unchecked_keys(self, units: ImageUnits, frames: LoadedFrames) -> list[bytes]:
        """Under these a store may hold damaged frames, so they count only once those decode."""
        groups = self._groups(units, frames)
        return [frames_key(f"{frames.key} {group}", units.salt) for group in groups]

    def _read_store(self, keys: list[bytes], units: ImageUnits) -> dict[bytes, Tensor]:
        stored = {key: self._tiler.read_store(key, units) for key in keys}
        return {key: rows for key, rows in stored.items() if rows is not None}

    def _video_family(self, image: LoadedImage) -> VideoFamily:
        return self._family.video.with_options(image.image.processor_options)

    def _groups(self, units: ImageUnits, frames: LoadedFrames) -> list[tuple[int, ...]]:
        """The numbers in the file of each unit's frames."""
        groups = self._family.video.groups(frames.video)
        return [tuple(map(frames.clock.frame_for, groups[index])) for index in units.indices]

    async def _cut_groups(
        self, image: LoadedImage, video: SampledVideo, groups: dict[bytes, tuple[int, ...]]
    ) -> dict[bytes, TowerInput]:
        numbers = sorted({number for group in groups.values() for number in group})
        pictures = await self._loader.readers.call(read_frames, image.file, numbers)
        decoded = dict(zip(numbers, pictures, strict=True))
        family = self._video_family(image)

        def preprocess(key: bytes, frames: list[Frame]) -> TowerInput:
            try:
                tile = family.preprocess(frames, video)
            except ValueError as error:  # how processors refuse a size
                raise InvalidRequest(f"its frames cannot be preprocessed: {error}") from None
            is_tile = self._family.tiling is Tiling.SEPARATE
            return tile if is_tile else Picture([tile], [], image.size, store_key=key)

        return {
            key: await self._loader.run(preprocess, key, [decoded[number] for number in group])
            for key, group in groups.items()
        }

    async def _cut_sound(self, image: LoadedImage) -> Sound:
        family = self._family.audio
        rate = family.sampling_rate
        samples = await self._loader.readers.call(read_audio, image.file, rate, image.samples)
        return Sound(await self._loader.run(family.preprocess, samples))
