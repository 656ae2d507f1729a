"""Mistral 3: an image keeps its shape, and a token ends each line of its placeholders."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from transformers import BatchFeature, ProcessorMixin

from triptych import v1 as pb
from triptych.errors import StartupError
from triptych.models.encoders.encoder import Features
from triptych.models.encoders.image import LOW_DETAIL_SIDE, ImageEncoder
from triptych.models.encoders.pixels import AS_BYTES
from triptych.models.encoders.placeholders import Placeholders
from triptych.models.family import Family
from triptych.models.processor import load_processor

if TYPE_CHECKING:
    from PIL.Image import Image


class PixtralProcessor(ProcessorMixin):  # type: ignore[misc]
    """The parts of transformers' processor of this name, which cannot be imported without torch.

    transformers picks the tokenizer's class by that name.
    """

    def __init__(
        self,
        image_processor: Any,
        tokenizer: Any,
        chat_template: Any = None,
        image_token: str = "[IMG]",
        image_break_token: str = "[IMG_BREAK]",
        image_end_token: str = "[IMG_END]",
    ) -> None:
        super().__init__(image_processor, tokenizer, chat_template=chat_template)
        self.image_token = image_token
        self.image_break_token_id = tokenizer.convert_tokens_to_ids(image_break_token)
        self.image_end_token_id = tokenizer.convert_tokens_to_ids(image_end_token)


class PixtralImages(ImageEncoder):
    """Mistral 3's images, which its Pixtral tower reads whole."""

    grid_name = "token_grid"
    packs_images = True
    option_names = ("size.longest_edge",)

    @property
    def _token_side(self) -> int:
        """The side of the square of pixels that becomes one token."""
        return int(self.config.vision_config.patch_size * self.config.spatial_merge_size)

    @property
    def _size_step(self) -> int:
        """What the processor rounds an image's sides up to a multiple of."""
        return self._token_side

    def _apply_options(self, options: pb.ProcessorOptions) -> None:
        # The tower has no positions for a longer side.
        if options.size.longest_edge > (most := self.config.vision_config.image_size):
            raise ValueError(f"size.longest_edge must be at most {most}")
        super()._apply_options(options)

    def coarser(self, most_rows: int) -> Iterator[pb.ProcessorOptions]:
        side = self._token_side
        for tokens in range((self._longest_edge(low_detail=False) - 1) // side, 0, -1):
            yield pb.ProcessorOptions(size=pb.SizeBounds(longest_edge=tokens * side))

    def _expand(self, width: int, height: int, low_detail: bool) -> Placeholders:
        wide, tall = self.resized_size(width, height, low_detail)
        if min(wide, tall) < self._token_side:
            raise ValueError("its shorter side would shrink to nothing")
        return self._frame(tall // self._token_side, wide // self._token_side)

    def resized_size(self, width: int, height: int, low_detail: bool) -> tuple[int, int]:
        from transformers.models.pixtral.image_processing_pil_pixtral import (
            get_resize_output_image_size,
        )

        blank = np.broadcast_to(0, (3, height, width))  # only its shape is read
        tall, wide = get_resize_output_image_size(
            blank, self._longest_edge(low_detail), self._size_step, "channels_first"
        )
        return wide, tall

    def _longest_edge(self, low_detail: bool) -> int:
        longest: int = self.processor.image_processor.size.longest_edge
        return min(longest, LOW_DETAIL_SIDE) if low_detail else longest

    def expand_embeddings(self, rows: int, stored_grid: tuple[int, ...]) -> Placeholders | None:
        match stored_grid:
            case (tall, wide) if tall > 0 and tall * wide == rows:
                return self._frame(tall, wide)
        return None

    def _frame(self, tall: int, wide: int) -> Placeholders:
        token_ids = ([self.token_id] * wide + [self.processor.image_break_token_id]) * tall
        token_ids[-1] = self.processor.image_end_token_id
        return Placeholders(token_ids, tall * wide, stored_grid=(tall, wide))

    def _tower_pixels(self, width: int, height: int, low_detail: bool) -> int:
        return math.prod(self.resized_size(width, height, low_detail))

    def preprocess(self, images: list[Image], low_detail: bool) -> Any:
        """The pixels are flat, so that images of any sizes can lie end to end in a batch."""
        size = {"longest_edge": self._longest_edge(low_detail)}
        inputs = self.processor.image_processor(
            images, size=size, patch_size=self._size_step, do_pad=False, **AS_BYTES
        )
        flat = np.concatenate([pixels.numpy() for pixels in inputs["pixel_values"]], axis=None)
        sizes = np.array(inputs["image_sizes"])
        return BatchFeature({"pixel_values": flat, "image_sizes": sizes}, tensor_type="pt")

    def embed(self, model: Any, inputs: Any) -> list[Features]:
        """Encode the images one by one, since the tower would pad them all to the largest."""
        sizes = inputs["image_sizes"].tolist()
        images = inputs["pixel_values"].split([3 * height * width for height, width in sizes])
        features: list[Features] = []
        for pixels, (height, width) in zip(images, sizes, strict=True):
            # The HF method fails on a batch that makes only one embedding row.
            copies = 2 if max(height, width) < 2 * self._token_side else 1
            batch = pixels.view(3, height, width).expand(copies, -1, -1, -1)
            output = model.model.get_image_features(
                pixel_values=batch, image_sizes=[(height, width)] * copies, return_dict=True
            )
            features.append((output.pooler_output[0],))
        return features


class Mistral3(Family):
    """The family of Mistral Small 3.1 and Ministral 3."""

    title = "Mistral 3"
    model_types = ("mistral3",)
    encoder_classes = (PixtralImages,)
    language_models = ("mistral", "ministral3")
    encoder_modules = ("vision_tower", "multi_modal_projector")

    def __init__(self, folder: Path, config: Any) -> None:
        super().__init__(folder, config)
        # Ministral 3 scales its queries, but only from a position that no self-test reaches.
        self.fits_native_step = config.text_config.model_type == "mistral"

    @cached_property
    def processor(self) -> Any:
        return checked(load_processor(self._folder, self.config, PixtralProcessor), self._folder)


def checked(processor: Any, folder: Path) -> Any:
    """Refuses a Pixtral image processor whose sizes `PixtralImages` would get wrong."""
    images = processor.image_processor
    if images.do_center_crop or not (images.do_resize and images.size.longest_edge):
        raise StartupError(
            f"the image processor in {folder} must set do_resize and size.longest_edge, and must "
            "not set do_center_crop"
        )
    return processor
