"""PaddleOCR-VL: a grid of patches, read by an ERNIE 4.5 language model with M-RoPE."""

from triptych.models.grid_family import GridFamily


class PaddleOcrVl(GridFamily):
    """The PaddleOCR-VL family, which encodes an image whole, as a grid of patches."""

    title = "PaddleOCR-VL"
    model_types = ("paddleocr_vl",)
    language_models = ("paddleocr_vl_text",)
    # Given a window, the stock model's mask ignores it while its cache keeps to it.
    refused_options = ("sliding_window",)
    vision_modules = ("visual", "projector")

    def _smart_resize(
        self, height: int, width: int, factor: int, min_pixels: int, max_pixels: int
    ) -> tuple[int, int]:
        from transformers.models.paddleocr_vl.image_processing_pil_paddleocr_vl import smart_resize

        tall, wide = smart_resize(height, width, factor, min_pixels, max_pixels)
        return tall, wide
