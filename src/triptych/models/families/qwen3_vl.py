"""Qwen3-VL: Qwen2.5-VL, plus "deepstack" features that are added inside the first layers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from triptych.models.clips.video import VideoFamily
from triptych.models.families.clips.qwen import Qwen3Video
from triptych.models.families.qwen2_5_vl import Qwen25Vl
from triptych.models.family import Features

if TYPE_CHECKING:
    from torch import Tensor


class Qwen3Vl(Qwen25Vl):
    """The Qwen3-VL family, whose embedding rows also hold the deepstack features."""

    title = "Qwen3-VL"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_vl",)

    @property
    def _video_class(self) -> type[VideoFamily] | None:
        return Qwen3Video

    @property
    def embedding_shapes(self) -> dict[str, tuple[int, ...]]:
        depth = len(self.config.vision_config.deepstack_visual_indexes)
        hidden = self.config.text_config.hidden_size
        return {"embeddings": (hidden,), "deepstack": (depth, hidden)}

    def embed(self, model: Any, inputs: Any) -> list[Features]:
        output = model.model.get_image_features(**inputs, return_dict=True)
        return list(zip(output.pooler_output, *output.deepstack_features, strict=True))

    def decoder_arguments(self, is_image: Tensor, image_rows: Tensor) -> dict[str, Any]:
        _, *deepstack = image_rows.split(self.config.text_config.hidden_size, dim=1)
        return {"visual_pos_masks": is_image[None], "deepstack_visual_embeds": deepstack}


class Qwen3VlMoe(Qwen3Vl):
    """Qwen3-VL with a mixture of experts in place of each MLP."""

    title = "Qwen3-VL-MoE"
    model_types = ("qwen3_vl_moe",)
    language_models = ("qwen3_vl_moe_text",)
    fits_fused_steps = False
