"""Counts the launches, bytes and waits of GPU steps at published shapes, with no GPU.

These are counts, and not speeds. The status is 1 if one is over its target, or a fast path is lost.
"""

import argparse
import multiprocessing
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

from benchmarks.counts.steps import PHOTOGRAPHS, PROMPT_TOKENS, STREAMS, Counts, count_model
from benchmarks.counts.tally import Tally

DECODE_LAUNCHES = {
    "Qwen2.5-VL-7B": 400,
    "Qwen3-VL-8B": 520,
    "Qwen3.5-9B": 700,
    "Qwen3-VL-30B-A3B": 1200,
    "Qwen3.5-35B-A3B": 1400,
    "Gemma-4-31B": 1100,
    "Gemma-4-E4B": 1000,
}
DECODE_BYTES = 1.2  # times those of the weights and the KV that the step needs
# These have room for little more than today's, so they catch code that has stopped being compiled.
PREFILL_LAUNCHES = 1.5  # times the target for decode
TOWER_LAUNCHES = 24  # for each layer
TOP_P_LAUNCHES = 25
UPLOADED_BYTES = 1.25  # times those of the pixels, as bytes


def overruns(shapes: str, counts: Counts) -> Iterator[str]:
    for name, problem in counts.problems.items():
        yield f"it does without the {name}: {problem}"
    target = DECODE_LAUNCHES[shapes]
    steps: dict[str, tuple[Tally, float]] = {
        "prefill": (counts.prefill, PREFILL_LAUNCHES * target),
        "top-p": (counts.top_p, TOP_P_LAUNCHES),
    }
    for streams, tally in counts.decode.items():
        steps[f"decode of {streams}"] = tally, target
        if tally.bytes_moved > DECODE_BYTES * counts.needed_bytes[streams]:
            yield f"decode of {streams} moves over {DECODE_BYTES} times the bytes that it needs"
    for size, tally, pixels in zip(PHOTOGRAPHS, counts.tower, counts.pixels, strict=True):
        steps[f"the tower at {size}"] = tally, TOWER_LAUNCHES * counts.tower_layers
        if tally.bytes_uploaded > UPLOADED_BYTES * pixels:
            yield f"the tower at {size} uploads {tally.bytes_uploaded / pixels:.2f} bytes a value"
    for name, (tally, most) in steps.items():
        if tally.launches.total() > most:
            yield f"{name} is over {most:.0f} launches: {dict(tally.launches)}"
        if tally.waits:
            yield f"{name} waits for the device {tally.waits} times"


def cells(shapes: str, counts: Counts) -> dict[str, str]:
    def launches(*tallies: Tally) -> str:
        return " / ".join(f"{each.launches.total():,}" for each in tallies)

    def gigabytes(*tallies: Tally) -> str:
        return " / ".join(f"{each.bytes_moved / 1e9:,.1f}" for each in tallies)

    decode, streams = counts.decode.values(), " / ".join(map(str, STREAMS))
    shares = (counts.decode[each].bytes_moved / counts.needed_bytes[each] for each in STREAMS)
    steps = [*decode, counts.prefill, counts.top_p, *counts.tower]
    return {
        "Shapes of": shapes,
        f"Decode launches, {streams} streams": launches(*decode),
        "Target": f"{DECODE_LAUNCHES[shapes]:,}",
        "GB": gigabytes(*decode),
        "Times the bytes needed": " / ".join(f"{each:.2f}" for each in shares),
        f"Prefill launches, {PROMPT_TOKENS:,} tokens": launches(counts.prefill),
        "Top-p launches": launches(counts.top_p),
        "Tower launches, 0.9 / 12 MP": launches(*counts.tower),
        "Tower GB": gigabytes(*counts.tower),
        "Waits": str(sum(each.waits for each in steps)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="make counts", description=__doc__)
    parser.add_argument(
        "--shapes", nargs="+", default=list(DECODE_LAUNCHES), choices=DECODE_LAUNCHES
    )
    parser.add_argument("--jobs", type=int, default=2, help="models at a time")
    options = parser.parse_args()
    failures: list[str] = []
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, spawn, max_tasks_per_child=1) as pool:
        results = zip(options.shapes, pool.map(count_model, options.shapes), strict=True)
        for number, (shapes, counts) in enumerate(results):
            row = cells(shapes, counts)
            if not number:
                print("|", " | ".join(row), "|\n" + "|---" * len(row) + "|")
            print("|", " | ".join(row.values()), "|", flush=True)
            failures += [f"{shapes}: {each}" for each in overruns(shapes, counts)]
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
