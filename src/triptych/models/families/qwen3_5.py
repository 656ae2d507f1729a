"""Qwen3.5: Qwen's images, and a language model in which most layers are recurrent."""

from __future__ import annotations

from triptych.errors import StartupError
from triptych.memory.layout import FullKv, LayerCache, RecurrentState
from triptych.models.families.qwen2_5_vl import Qwen25Vl
from triptych.models.families.qwen3_vl import Qwen3Images, Qwen3Video


class Qwen35(Qwen25Vl):
    """The Qwen3.5 family, dense or with experts. Three layers in four are Gated DeltaNet."""

    title = "Qwen3.5"
    model_types = ("qwen3_5", "qwen3_5_moe")
    encoder_classes = (Qwen3Images, Qwen3Video)
    language_models = ("qwen3_5_text", "qwen3_5_moe_text")
    fits_native_step = False

    @property
    def layer_caches(self) -> list[LayerCache]:
        text = self.text_config
        key_width = text.linear_num_key_heads * text.linear_key_head_dim
        value_width = text.linear_num_value_heads * text.linear_value_head_dim
        by_type: dict[str, LayerCache] = {
            "full_attention": FullKv(text.num_key_value_heads, text.head_dim),
            "linear_attention": RecurrentState(
                module="linear_attn",
                # The queries, keys and values of the last few tokens.
                convolution_shape=(text.linear_conv_kernel_dim - 1, 2 * key_width + value_width),
                recurrent_shape=(
                    text.linear_num_value_heads,
                    text.linear_key_head_dim,
                    text.linear_value_head_dim,
                ),
            ),
        }
        if unknown := set(text.layer_types) - by_type.keys():
            raise StartupError(f"layer_types {sorted(unknown)} are not supported")
        return [by_type[each] for each in text.layer_types]
