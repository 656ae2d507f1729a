"""SmolVLM and Idefics3: a grid of tiles and an overview, framed by row and column tokens."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from triptych import v1 as pb
from triptych.media.expansion import Expansion, Tiling
from triptych.models.family import Family, Tile

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor


class SmolVlm(Family):
    """The SmolVLM and Idefics3 family, whose tiles are each encoded and placed by themselves."""

    title = "SmolVLM/Idefics3"
    model_types = ("smolvlm", "idefics3")
    vision_modules = ("vision_model", "connector")
    language_module = "text_model"
    tiling = Tiling.SEPARATE
    grid_name = "tile_grid"
    option_names = ("size.longest_edge", "do_image_splitting")

    def coarser(self, most_rows: int) -> Iterator[pb.ProcessorOptions]:
        processor = self.processor.image_processor
        side = processor.max_image_size["longest_edge"]
        most_tiles = most_rows // self.processor.image_seq_len - 1  # and the overview
        for tiles in range(min(most_tiles, (processor.size.longest_edge - 1) // side), 1, -1):
            yield pb.ProcessorOptions(size=pb.SizeBounds(longest_edge=tiles * side))

    def _expand(self, width: int, height: int, low_detail: bool) -> Expansion:
        _, tall, wide = self.processor.image_processor.get_number_of_image_patches(
            height, width, _options(low_detail)
        )
        return self._frame(tall, wide)

    def resized_size(self, width: int, height: int, low_detail: bool) -> tuple[int, int]:
        """At any detail, the processor first scales an image to the size of its grid of tiles."""
        processor = self.processor.image_processor
        _, tall, wide = processor.get_number_of_image_patches(
            height, width, {"do_image_splitting": True}
        )
        side = processor.max_image_size["longest_edge"]
        return max(wide, 1) * side, max(tall, 1) * side

    def expand_embeddings(self, rows: int, stored_grid: tuple[int, ...]) -> Expansion | None:
        match stored_grid:
            case (tall, wide) if min(tall, wide) > 0 or tall == wide == 0:
                if (tall * wide + 1) * self.processor.image_seq_len == rows:
                    return self._frame(tall, wide)
        return None

    def _frame(self, tall: int, wide: int) -> Expansion:
        """Write the tokens for a grid of tiles and its overview. A 0 x 0 grid is the overview."""
        text = self.processor.replace_image_token({"rows": [[tall]], "cols": [[wide]]}, 0)
        token_ids = self.processor.tokenizer.encode(text, add_special_tokens=False)
        rows = token_ids.count(self.image_token_id)
        return Expansion(token_ids, rows, tiles=tall * wide + 1, stored_grid=(tall, wide))

    def split_into_tiles(self, picture: Image, low_detail: bool) -> list[Tile]:
        options = _options(low_detail)
        inputs = self.processor.image_processor([[picture]], return_tensors="pt", **options)
        count = inputs["pixel_values"].shape[1]
        return [{name: each[0, at] for name, each in inputs.items()} for at in range(count)]

    def embed_tiles(self, model: Any, tiles: Tile) -> Sequence[Tensor]:
        as_images = {name: each[:, None] for name, each in tiles.items()}
        return list(model.model.get_image_features(**as_images, return_dict=True).pooler_output)


def _options(low_detail: bool) -> dict[str, Any]:
    return {"do_image_splitting": False} if low_detail else {}
