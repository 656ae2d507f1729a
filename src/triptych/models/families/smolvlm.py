"""SmolVLM and Idefics3: a grid of tiles and an overview, framed by row and column tokens."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.media.headers import VideoHeader
from triptych.models.encoders.encoder import Tile, Tiling
from triptych.models.encoders.image import ImageEncoder
from triptych.models.encoders.pixels import AS_BYTES, PIXELS
from triptych.models.encoders.placeholders import Placeholders, SampledVideo
from triptych.models.encoders.video import Frame, VideoEncoder, channels_first
from triptych.models.family import Family, Recipe
from triptych.protocol.processor_options import sampling_options

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor


SKIPPED_SECONDS = 1  # at each end of a long video


class SmolVlmImages(ImageEncoder):
    """SmolVLM's images, whose tiles are each encoded and placed by themselves."""

    tiling = Tiling.SEPARATE
    grid_name = "tile_grid"
    option_names = ("size.longest_edge", "do_image_splitting")

    def coarser(self, most_rows: int) -> Iterator[pb.ProcessorOptions]:
        processor = self.processor.image_processor
        side = processor.max_image_size["longest_edge"]
        most_tiles = most_rows // self.processor.image_seq_len - 1  # and the overview
        for tiles in range(min(most_tiles, (processor.size.longest_edge - 1) // side), 1, -1):
            yield pb.ProcessorOptions(size=pb.SizeBounds(longest_edge=tiles * side))

    def _expand(self, width: int, height: int, low_detail: bool) -> Placeholders:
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

    def expand_embeddings(self, rows: int, stored_grid: tuple[int, ...]) -> Placeholders | None:
        match stored_grid:
            case (tall, wide) if min(tall, wide) > 0 or tall == wide == 0:
                if (tall * wide + 1) * self.processor.image_seq_len == rows:
                    return self._frame(tall, wide)
        return None

    def _frame(self, tall: int, wide: int) -> Placeholders:
        """Write the tokens for a grid of tiles and its overview. A 0 x 0 grid is the overview."""
        text = self.processor.replace_image_token({"rows": [[tall]], "cols": [[wide]]}, 0)
        token_ids = self.processor.tokenizer.encode(text, add_special_tokens=False)
        rows = token_ids.count(self.token_id)
        return Placeholders(token_ids, rows, tiles=tall * wide + 1, stored_grid=(tall, wide))

    def split_into_tiles(self, image: Image, low_detail: bool) -> list[Tile]:
        options = _options(low_detail)
        inputs = self.processor.image_processor(
            [[image]], return_tensors="pt", **options, **AS_BYTES
        )
        inputs[PIXELS] = inputs[PIXELS].byte()  # it gathers the tiles in a tensor of floats
        count = inputs[PIXELS].shape[1]
        return [{name: each[0, at] for name, each in inputs.items()} for at in range(count)]

    def embed_tiles(self, model: Any, tiles: Tile) -> Sequence[Tensor]:
        """No tile is padded. transformers would wait for the device to find that out."""
        tower, pixels = model.model.vision_model, tiles[PIXELS]
        patches = (side // tower.patch_size for side in pixels.shape[2:])
        hidden = tower.embeddings(pixels, pixels.new_ones(len(pixels), *patches).bool())
        hidden = tower.encoder(inputs_embeds=hidden).last_hidden_state
        return list(model.model.connector(tower.post_layernorm(hidden)))


class SmolVlmVideo(VideoEncoder):
    """SmolVLM2's videos, whose frames have the same placeholder as images."""

    hf_name = "SmolVLMVideoProcessor"
    defaults: ClassVar[dict[str, Any]] = {
        "do_sample_frames": False,
        "max_image_size": {"longest_edge": 364},
    }

    @property
    def is_present(self) -> bool:
        """The processor of Idefics3, which the first SmolVLM has, knows no video."""
        return type(self.processor).__name__ == "SmolVLMProcessor"

    @property
    def chat_template(self) -> str:
        from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

        return str(DEFAULT_CHAT_TEMPLATE)

    @property
    def token_id(self) -> int:
        return int(self.config.image_token_id)

    def _settings_from(self, stored: dict[str, Any]) -> dict[str, Any]:
        settings = super()._settings_from(stored)
        if sampling := stored.get("video_sampling"):
            settings |= {"fps": sampling["fps"], "num_frames": sampling["max_frames"]}
        if settings["fps"] or settings["num_frames"]:
            settings["do_sample_frames"] = True
        return settings

    def _sampling_in(self, options: pb.ProcessorOptions) -> dict[str, Any]:
        """The two go together here: `fps` is the rate, and `num_frames` the most frames."""
        given = sampling_options(options)
        return {"do_sample_frames": True} | given if given else {}

    def _pixel_options_in(self, options: pb.ProcessorOptions) -> dict[str, Any]:
        longest_edge = options.size.longest_edge
        return {"size": {"longest_edge": longest_edge}} if longest_edge else {}

    def _rate_and_most_frames(self, header: VideoHeader) -> tuple[float, int]:
        return self.settings.fps or header.fps, self.settings.num_frames or header.frames

    def _count_frames(self, header: VideoHeader) -> int:
        fps, most_frames = self._rate_and_most_frames(header)
        return max(1, round(min(fps * header.seconds, most_frames, header.frames)))

    def _indices(self, header: VideoHeader, count: int) -> NDArray[np.int64]:
        fps, most_frames = self._rate_and_most_frames(header)
        first, last = 0, header.frames - 1
        if header.seconds - 2 * SKIPPED_SECONDS > most_frames * fps:
            skipped = SKIPPED_SECONDS * header.fps
            inner_first, inner_last = int(skipped), min(int(header.frames - skipped), last)
            if inner_first < inner_last:
                first, last = inner_first, inner_last
        return np.unique(np.linspace(first, last, count, dtype=np.int64))

    def _resized_size(self, width: int, height: int, frames: int) -> tuple[int, int]:
        side = self.settings.max_image_size["longest_edge"]
        tile_side = self.processor.image_processor.max_image_size["longest_edge"]
        if side != tile_side:
            raise InvalidRequest(
                f"this model's videos are not served: its video processor's max_image_size is "
                f"{side}, but its tiles have {tile_side} pixels a side"
            )
        return side, side

    def _group_rows(self, video: SampledVideo) -> int:
        return int(self.processor.image_seq_len)

    def largest_frame_pixels(self, video: SampledVideo) -> int:
        """The processor scales a frame to `size`, and only then to a tile."""
        from transformers.models.smolvlm.video_processing_smolvlm import MAX_IMAGE_SIZE

        size = self._pixel_options.get("size") or self._hf.size
        side: int = min(size.get("longest_edge") or 0, MAX_IMAGE_SIZE)
        return max(super().largest_frame_pixels(video), side**2)

    def preprocess(self, frames: Sequence[Frame], video: SampledVideo) -> Tile:
        inputs = self._run_hf(channels_first(frames))
        return {name: inputs[name][0, 0] for name in self._hf.model_input_names if name in inputs}


class SmolVlm(Family):
    """The SmolVLM and Idefics3 family."""

    title = "SmolVLM/Idefics3"
    model_types = ("smolvlm", "idefics3")
    encoder_classes = (SmolVlmImages, SmolVlmVideo)
    encoder_modules = ("vision_model", "connector")
    language_module = "text_model"

    @cached_property
    def page_recipe(self) -> Recipe:  # type: ignore[override]
        """granite-docling and SmolDocling are of this family, and have tokens for DocTags."""
        if "<doctag>" in self.processor.tokenizer.get_added_vocab():
            return Recipe("Convert this page to docling.", format="doctags")
        return Recipe()


def _options(low_detail: bool) -> dict[str, Any]:
    return {"do_image_splitting": False} if low_detail else {}
