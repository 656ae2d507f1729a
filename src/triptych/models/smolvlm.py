"""SmolVLM and Idefics3: a grid of tiles and an overview, framed by row and column tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from triptych.models.family import Expansion, Family

if TYPE_CHECKING:
    from PIL.Image import Image


class SmolVlm(Family):
    title = "SmolVLM/Idefics3"
    model_types = ("smolvlm", "idefics3")
    vision_modules = ("vision_model", "connector")
    language_module = "text_model"

    def _expand(self, width: int, height: int, low_detail: bool) -> Expansion:
        _, rows, columns = self.processor.image_processor.get_number_of_image_patches(
            height, width, _options(low_detail)
        )
        text = self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
        token_ids = self.processor.tokenizer.encode(text, add_special_tokens=False)
        return Expansion(token_ids, token_ids.count(self.image_token_id), tiles=rows * columns + 1)

    def preprocess(self, pictures: list[Image], low_detail: bool) -> Any:
        # One list for each picture, or their features come back as one.
        samples = [[picture] for picture in pictures]
        return self.processor.image_processor(samples, return_tensors="pt", **_options(low_detail))


def _options(low_detail: bool) -> dict[str, Any]:
    return {"do_image_splitting": False} if low_detail else {}
