"""How a family sizes an image, counts its tokens, and preprocesses it."""

from __future__ import annotations

import copy
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.models.encoders.encoder import Encoder, Tile
from triptych.models.encoders.pixels import AS_BYTES, Normalisation
from triptych.models.encoders.placeholders import Placeholders
from triptych.protocol.processor_options import given_options

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

# At low detail, a family without tiles fits an image to a square of this side, or to its area.
LOW_DETAIL_SIDE = 512

# What transformers' image processors hold at their peak, rounded up from measurements.
BYTES_PER_IMAGE_PIXEL = 20  # the image, and their copies of it at that size
BYTES_PER_EDGE_PIXEL = 128  # the resampling weights, which matter for a very thin image
BYTES_PER_RESIZED_PIXEL = 12
BYTES_PER_TOWER_PIXEL = 48  # these are floats


class ImageEncoder(Encoder):
    """A family's images. Its tower reads a video's frames too."""

    modality = pb.MODALITY_UNSPECIFIED
    # Whether its tower lays a batch's images end to end, and marks their boundaries for attention.
    packs_images: ClassVar[bool] = False

    @property
    def token_id(self) -> int:
        return int(self.config.image_token_id)

    @property
    def markups(self) -> tuple[str, ...]:
        return (str(self.processor.image_token),)

    # Resolution

    def standard_options(self, options: pb.ProcessorOptions) -> pb.ProcessorOptions:
        """Give any option that has two names by one of them."""
        return options

    def with_options(self, options: pb.ProcessorOptions) -> Self:
        """A copy whose processor has these standard options as its defaults."""
        if not options.ByteSize():
            return self
        other = copy.copy(self)
        other.processor = copy.copy(self.processor)
        other.processor.image_processor = copy.copy(self.processor.image_processor)
        try:
            other._apply_options(options)
        except ValueError as error:
            raise InvalidRequest(f"mm_processor_kwargs: {error}") from None
        return other

    def _apply_options(self, options: pb.ProcessorOptions) -> None:
        """Raises `ValueError` for a value that the processor cannot work with."""
        processor = self.processor.image_processor
        for field, value in options.ListFields():
            if field.name == "size":
                value = replace(processor.size, **dict(given_options(value)))
            setattr(processor, field.name, value)

    def coarser(self, most_rows: int) -> Iterator[pb.ProcessorOptions]:
        """Changes of options that may bring an image within `most_rows`, the mildest first."""
        return iter(())

    # Prompts

    def expand(self, width: int, height: int, low_detail: bool) -> Placeholders:
        """Work out an image's tokens from its size alone, by the processor's own arithmetic."""
        try:
            return self._expand(width, height, low_detail)
        except (ValueError, ZeroDivisionError) as error:
            raise InvalidRequest(
                f"{self.title} cannot read {width} x {height} pixels: {error}"
            ) from None

    @abstractmethod
    def _expand(self, width: int, height: int, low_detail: bool) -> Placeholders: ...

    def resized_size(self, width: int, height: int, low_detail: bool) -> tuple[int, int]:
        """The width and height of the largest image that the processor makes of an image.

        By default it follows the HF image processor, as for CLIP, which may pad an image to a
        square, and scales it before it crops it.
        """
        processor = self.processor.image_processor
        size = processor.size
        if hasattr(processor, "pad_to_square") and processor.do_pad:
            side = max(width, height, size.shortest_edge or size.height)
            return side, side
        if not processor.do_resize:
            return width, height
        if not size.shortest_edge:
            return size.width or size.max_width, size.height or size.max_height
        scale = size.shortest_edge / min(width, height)
        if size.longest_edge:
            scale = min(scale, size.longest_edge / max(width, height))
        return round(width * scale), round(height * scale)

    def largest_size(self, max_pixels: int) -> tuple[int, int]:
        """The width and height of an image within `max_pixels` that takes the most tokens."""
        side = math.isqrt(max_pixels)
        return side, side

    def expand_embeddings(self, rows: int, stored_grid: tuple[int, ...]) -> Placeholders | None:
        """Work out an embedding file's tokens, or return None if no image could have given it."""
        return self._placeholders(rows)

    def _placeholders(self, rows: int, **details: Any) -> Placeholders:
        return Placeholders([self.token_id] * rows, rows, **details)

    def _count_rows(self, width: int, height: int, **options: Any) -> int:
        counts = self.processor._get_num_multimodal_tokens(image_sizes=[(height, width)], **options)
        return int(counts.num_image_tokens[0])

    def fits(self, image: pb.ImageLayout, token_ids: Sequence[int]) -> bool:
        return self._fits(image)  # two images may touch

    # Pixels

    def preprocessing_bytes(self, width: int, height: int, low_detail: bool) -> int:
        """The most memory that a decoded image and the processor's copies of it take."""
        resized_width, resized_height = self.resized_size(width, height, low_detail)
        return (
            BYTES_PER_IMAGE_PIXEL * width * height
            + BYTES_PER_EDGE_PIXEL * (width + height + resized_width + resized_height)
            + BYTES_PER_RESIZED_PIXEL * resized_width * resized_height
            + BYTES_PER_TOWER_PIXEL * self._tower_pixels(width, height, low_detail)
        )

    def _tower_pixels(self, width: int, height: int, low_detail: bool) -> int:
        """How many pixels the vision tower reads for an image."""
        tile_side: int = self.config.vision_config.image_size
        return self.expand(width, height, low_detail).tiles * tile_side**2

    def preprocess(self, images: list[Image], low_detail: bool) -> Any:
        return self.processor.image_processor(images, return_tensors="pt", **AS_BYTES)

    def split_into_tiles(self, image: Image, low_detail: bool) -> list[Tile]:
        """Preprocess an image into its tiles. A family without tiles has just one."""
        return [dict(self.preprocess([image], low_detail))]

    @property
    def normalisation(self) -> Normalisation:
        return Normalisation.of(self.processor.image_processor)

    def normalised(self, pixels: Tensor, normalisation: Normalisation) -> Tensor:
        """The floats of a tile's pixels: those of one image, or of a list of images or patches."""
        count = 1 if pixels.ndim in (1, 3) else len(pixels)
        return normalisation(pixels.reshape(count, 3, -1)).view(pixels.shape)
