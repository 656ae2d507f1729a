"""What the caches and a second encoder do to the time to first token, on the default model."""

import io
import random
import statistics
import time
from collections import defaultdict
from typing import Any

from PIL import Image, ImageDraw

from triptych import Client, message
from triptych import v1 as pb
from triptych_cli.supervisor import UpSettings
from triptych_cli.up import running_stack

ROUNDS = 3
QUESTION = "Describe this screenshot."


def screenshot(seed: int, clock: str = "09:41") -> bytes:
    """A square page of text, with no two of its 17 tiles alike, and a clock in one corner."""
    rng, page = random.Random(seed), Image.new("RGB", (1024, 1024), "white")
    draw = ImageDraw.Draw(page)
    for top in range(48, 1024, 24):
        words = ("".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 9))) for _ in range(24))
        draw.text((8, top), " ".join(words), "black", font_size=18)
    draw.text((930, 8), clock, "navy", font_size=24)
    page.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def first_token_seconds(client: Client, messages: list[pb.Message]) -> float:
    started = time.perf_counter()
    stream = client.stream(messages, temperature=0, max_tokens=4)
    next(stream)
    seconds = time.perf_counter() - started
    list(stream)
    return seconds


def asking(picture: bytes) -> list[pb.Message]:
    return [message("user", QUESTION, [picture])]


def measure(cases: dict[str, Any], **options: Any) -> dict[str, float]:
    samples = defaultdict(list)
    settings = UpSettings(http_port=0, grpc_port=0, **options)
    with running_stack(settings) as stack, stack.client() as client:
        for seed in range(settings.encoders):
            client.generate("Warm up.", images=[screenshot(-seed - 1)], detail="low", max_tokens=2)
        for seed in range(ROUNDS):
            for name, make in cases.items():
                samples[name].append(first_token_seconds(client, make(seed)))
    return {name: statistics.median(each) for name, each in samples.items()}


def main() -> None:
    cold = {"Cold": lambda seed: asking(screenshot(seed))}
    warm = {
        "The same image, with another question": lambda seed: [
            message("user", "What does it say?", [screenshot(seed)])
        ],
        "The same image, after other text": lambda seed: [
            message("system", f"Case {seed}."),
            *asking(screenshot(seed)),
        ],
        "One corner changed": lambda seed: asking(screenshot(seed, clock="09:42")),
    }
    times = measure(cold | warm)
    print("| Request | First token, s | Ratio to cold |\n|---|---|---|")
    for name, seconds in times.items():
        print(f"| {name} | {seconds:.2f} | {seconds / times['Cold']:.3f} |")
    one, two = (measure(cold, encoders=count, threads=1)["Cold"] for count in (1, 2))
    print(f"\nOne single-threaded encoder: {one:.1f} s. Two: {two:.1f} s, {one / two:.2f}x faster.")


if __name__ == "__main__":
    main()
