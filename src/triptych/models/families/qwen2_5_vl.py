"""Qwen2.5-VL: an image keeps its shape, and its tokens have positions along three axes (M-RoPE)."""

from typing import ClassVar

from triptych.models.clips.video import VideoFamily
from triptych.models.families.clips.qwen import Qwen25Video
from triptych.models.grid_family import GridFamily


class Qwen25Vl(GridFamily):
    """The Qwen2.5-VL family, which encodes an image whole, as a grid of patches."""

    title = "Qwen2.5-VL"
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_5_vl",)
    vision_modules = ("visual",)
    runs_on_sglang = True

    @property
    def _video_class(self) -> type[VideoFamily] | None:
        return Qwen25Video

    def _smart_resize(
        self, height: int, width: int, factor: int, min_pixels: int, max_pixels: int
    ) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        tall, wide = smart_resize(height, width, factor, min_pixels, max_pixels)
        return tall, wide
