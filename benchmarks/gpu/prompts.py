"""Request bodies that no cache has seen, made before any clock starts."""

import base64
import io
import json
import random
import string
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageChops
from skimage import data as sample_images
from transformers import AutoProcessor

Size = tuple[int, int]

JPEG_QUALITY = 90
GRAIN = 4  # a sensor's noise, without which an enlarged picture makes too small a file
CHARACTERS_FOR_A_TOKEN = 8  # more than any tokenizer puts in one token of random letters
TEMPLATE_SAMPLE = [{"role": "user", "content": [{"type": "text", "text": ""}]}]


class Prompts:
    """Makes the requests for one model."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._processor = AutoProcessor.from_pretrained(model)
        empty = self._processor.apply_chat_template(TEMPLATE_SAMPLE, add_generation_prompt=True)
        self._template_tokens = len(self._processor.tokenizer.encode(empty))

    def body(
        self, text_tokens: int, answer_tokens: int, images: Sequence[Size] = (), **options: Any
    ) -> bytes:
        """A greedy request of fixed length, unless `options` say otherwise."""
        text = self._text(max(8, text_tokens - self._template_tokens))
        content = [*map(_image_part, images), {"type": "text", "text": text}]
        request = {
            "model": self._model,
            "messages": [{"role": "user", "content": content}],
            "temperature": 0,
            "max_tokens": answer_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return json.dumps(request | options).encode()

    def patches(self, size: Size) -> int:
        width, height = size
        return int(self._processor.image_processor.get_number_of_image_patches(height, width, {}))

    def _text(self, tokens: int) -> str:
        letters = random.choices(string.ascii_lowercase + "    ", k=tokens * CHARACTERS_FOR_A_TOKEN)
        tokenizer = self._processor.tokenizer
        return str(tokenizer.decode(tokenizer.encode("".join(letters))[:tokens]))


def _image_part(size: Size) -> dict[str, Any]:
    shifted = ImageChops.offset(_photograph(size), *map(random.randrange, size))
    file = io.BytesIO()
    shifted.save(file, "JPEG", quality=JPEG_QUALITY)
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


@cache
def _photograph(size: Size) -> Image.Image:
    pixels = np.asarray(Image.fromarray(sample_images.astronaut()).resize(size))
    grain = GRAIN * np.random.default_rng(0).standard_normal(pixels.shape, np.float32)
    return Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8))
