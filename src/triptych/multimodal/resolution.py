"""Chooses how closely an image is read, from `mm_processor_kwargs` and `--max-image-tokens`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

from triptych import v1 as pb
from triptych.errors import InvalidRequest, StartupError
from triptych.media.image.decoding import ImageHeader, reduced_size
from triptych.models.encoders.placeholders import Placeholders
from triptych.models.encoders.video import VideoEncoder
from triptych.models.family import Family
from triptych.protocol.processor_options import (
    given_options,
    merged,
    parse_processor_options,
    sampling_options,
    without_sampling,
)
from triptych.settings import FrontSettings, Limits

Size = tuple[int, int]
ORDINARY_SIZE = (1024, 768)


@dataclass(frozen=True)
class Reading:
    """The way in which one image is read, and the tokens that come of it."""

    options: pb.ProcessorOptions
    low_detail: bool
    placeholders: Placeholders
    reduction: int = 1  # how many times smaller than its file the image is decoded


@dataclass(frozen=True)
class Resolution:
    """The processor's options for a request, and the bound on the tokens of each of its images."""

    family: Family
    limits: Limits
    options: pb.ProcessorOptions = field(default_factory=pb.ProcessorOptions)
    max_image_tokens: int | None = None
    # Apart, since a video processor heeds other options, and a rate must not change an image's key.
    video_options: pb.ProcessorOptions = field(default_factory=pb.ProcessorOptions)
    use_audio_in_video: bool = False

    @classmethod
    def from_settings(cls, family: Family, settings: FrontSettings) -> Self:
        """The server's default. It fails at start if that would refuse every image."""
        resolution = cls(family, settings, max_image_tokens=settings.max_image_tokens)
        if not (family.encoders and (settings.mm_processor_kwargs or settings.max_image_tokens)):
            return resolution
        try:
            resolution = resolution.overridden(
                parse_processor_options(settings.mm_processor_kwargs)
            )
            resolution.within_tokens(ORDINARY_SIZE, low_detail=False)
        except InvalidRequest as error:
            raise StartupError(f"no image could be read with these flags: {error}") from None
        return resolution

    def overridden(self, options: pb.ProcessorOptions) -> Self:
        """This, with some options replaced. They are checked against the family and the limits."""
        self._check(options)
        standard = self.family.images.standard_options(options)
        video_options = self._overridden_for_videos(options)
        options = merged(self.options, without_sampling(standard))
        limit = self.limits.max_image_pixels
        if (largest := max(options.size.shortest_edge, options.size.longest_edge)) > limit:
            raise InvalidRequest(
                f"mm_processor_kwargs: {largest} is over the limit of {limit} (--max-image-pixels)"
            )
        self.family.images.with_options(options)  # which checks that they agree with each other
        hears = self.use_audio_in_video
        if standard.HasField("use_audio_in_video"):
            hears = standard.use_audio_in_video
        return replace(self, options=options, video_options=video_options, use_audio_in_video=hears)

    def _check(self, options: pb.ProcessorOptions) -> None:
        names = [name for each in self.family.encoders.values() for name in each.option_names]
        for name, value in given_options(options):
            if name not in names and (name, value) != ("use_audio_in_video", False):
                title, taken = self.family.title, ", ".join(names) or "none"
                raise InvalidRequest(
                    f"mm_processor_kwargs: {title} has no option {name}; it takes {taken}"
                )
            if value is not False and not 0 < value < math.inf:
                raise InvalidRequest(f"mm_processor_kwargs: {name} must be above 0, and finite")

    def _overridden_for_videos(self, options: pb.ProcessorOptions) -> pb.ProcessorOptions:
        """Either of `fps` and `num_frames` takes the place of both of the defaults."""
        defaults = self.video_options
        if not options.ByteSize() or pb.MODALITY_VIDEO not in self.family.encoders:
            return defaults
        kept = without_sampling(defaults) if sampling_options(options) else defaults
        return merged(kept, self.family.encoder_of(VideoEncoder).own_options(options))

    def read(self, header: ImageHeader, low_detail: bool) -> Reading:
        reading = self.within_tokens(header.size, low_detail)
        if header.reductions != (1,):
            reading = self._reduced(reading, header)
        self._check_resized_size(reading, reduced_size(header.size, reading.reduction))
        self.check_tokens(reading.placeholders)
        return reading

    def within_tokens(self, size: Size, low_detail: bool) -> Reading:
        """The closest reading that keeps to `--max-image-tokens`."""
        for reading in self._readings(size, low_detail):
            if reading.placeholders.rows <= (self.max_image_tokens or math.inf):
                break
        self.check_tokens(reading.placeholders)
        return reading

    def check_tokens(self, placeholders: Placeholders) -> None:
        if self.max_image_tokens and placeholders.rows > self.max_image_tokens:
            raise InvalidRequest(
                f"it takes {placeholders.rows} tokens and cannot be made smaller, but the limit is "
                f"{self.max_image_tokens} (--max-image-tokens)"
            )

    def _readings(self, size: Size, low_detail: bool) -> Iterator[Reading]:
        """The reading that was asked for, and then ever coarser ones."""

        def reading(options: pb.ProcessorOptions, low_detail: bool) -> Reading:
            placeholders = self.family.images.with_options(options).expand(*size, low_detail)
            return Reading(options, low_detail, placeholders)

        yield reading(self.options, low_detail)
        assert self.max_image_tokens, "the first reading suits every image when there is no bound"
        for coarser in self.family.images.with_options(self.options).coarser(self.max_image_tokens):
            yield reading(merged(self.options, coarser), low_detail)
        yield reading(self.options, low_detail=True)

    def _reduced(self, reading: Reading, header: ImageHeader) -> Reading:
        """Decode a huge JPEG as small as it can be while the model still has to shrink it."""
        encoder = self.family.images.with_options(reading.options)
        wanted_width, wanted_height = encoder.resized_size(*header.size, reading.low_detail)
        for reduction in sorted(header.reductions, reverse=True):
            width, height = reduced_size(header.size, reduction)
            placeholders = encoder.expand(width, height, reading.low_detail)
            if (
                width >= wanted_width
                and height >= wanted_height
                and placeholders == reading.placeholders
            ):
                break
        return replace(reading, placeholders=placeholders, reduction=reduction)

    def _check_resized_size(self, reading: Reading, size: Size) -> None:
        encoder, limit = self.family.images, self.limits.max_image_pixels
        width, height = encoder.with_options(reading.options).resized_size(
            *size, reading.low_detail
        )
        if width * height <= limit:
            return
        # A limit below the size that the model enlarges every image to must not refuse them all.
        usual_size = encoder.resized_size(*encoder.largest_size(limit), reading.low_detail)
        if width * height > math.prod(usual_size):
            raise InvalidRequest(
                f"{encoder.title} would resize its {size[0]} x {size[1]} pixels to "
                f"{width} x {height}, over the limit of {limit} (--max-image-pixels)"
            )
