"""Items a second from `/v1/embeddings`, against transformers on batches of 16.

Run it as `python -m benchmarks.embeddings`. Both give the last token's state, of the same inputs in
the same order. The texts are the paragraphs of this project's manual, sorted by length so that
transformers pads little.
"""

import argparse
import secrets
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import torch
from PIL.Image import Image
from transformers import AutoModel, AutoProcessor

from tests.support.pictures import data_url, photo
from triptych import LLM

BATCH, ROUNDS = 16, 3
ONE_TILE = {"do_image_splitting": False}


def paragraphs(count: int) -> list[str]:
    pages = sorted(Path(__file__).parents[1].glob("docs/*/*.md"))
    found = [each for page in pages for each in page.read_text().split("\n\n")]
    prose = [each for each in found if each[0].isalpha() and "<" not in each]
    return sorted(prose[:count], key=len)


def crops(count: int) -> list[Image]:
    whole = photo("astronaut", (600, 600))
    return [whole.crop((at, at, at + 512, at + 512)) for at in range(count)]


@torch.inference_mode()
def by_transformers(model: Any, processor: Any, items: list[Any]) -> list[Any]:
    vectors: list[Any] = []
    for start in range(0, len(items), BATCH):
        batch = items[start : start + BATCH]
        if isinstance(batch[0], str):
            inputs = processor(batch, padding=True, padding_side="right", return_tensors="pt")
        else:
            chat = [{"role": "user", "content": [{"type": "image"}]}]
            texts = [processor.apply_chat_template(chat, add_generation_prompt=True)] * len(batch)
            images = [[each] for each in batch]
            inputs = processor(text=texts, images=images, return_tensors="pt", **ONE_TILE)
        states = model(**inputs, use_cache=False).last_hidden_state
        last = states[range(len(batch)), inputs["attention_mask"].sum(dim=1) - 1]
        vectors += torch.nn.functional.normalize(last).tolist()
    return vectors


def by_triptych(url: str, items: list[Any]) -> list[Any]:
    body: dict[str, Any] = {"input": items, "cache_salt": secrets.token_hex()}
    if not isinstance(items[0], str):
        parts = [{"type": "image_url", "image_url": {"url": data_url(each)}} for each in items]
        body |= {"input": parts, "mm_processor_kwargs": ONE_TILE}
    reply = httpx.post(f"{url}/v1/embeddings", json=body, timeout=600, trust_env=False)
    return [each["embedding"] for each in reply.raise_for_status().json()["data"]]


def race(name: str, items: list[Any]) -> None:
    model = AutoModel.from_pretrained(name, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(name)
    with LLM(name, runner="pooling") as llm:
        sides: list[Callable[[list[Any]], list[Any]]] = [
            partial(by_triptych, llm.url),
            partial(by_transformers, model, processor),
        ]
        difference = np.ptp([side(items[:4]) for side in sides], axis=0).max()
        rounds = [[rate(side, items) for side in sides] for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{name}: {ours:.2f} items/s against {theirs:.2f}, which is {ours / theirs:.2f} times. "
        f"The vectors differ by at most {difference:.1e}."
    )


def rate(side: Callable[[list[Any]], object], items: list[Any]) -> float:
    started = time.perf_counter()
    side(items)
    return len(items) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=96)
    parser.add_argument("--images", type=int, default=16)
    arguments = parser.parse_args()
    if arguments.texts:
        race("HuggingFaceTB/SmolLM2-135M-Instruct", paragraphs(arguments.texts))
    if arguments.images:
        race("HuggingFaceTB/SmolVLM-256M-Instruct", crops(arguments.images))


if __name__ == "__main__":
    main()
