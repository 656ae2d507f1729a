"""How close a CPU's kernels come to the hardware: `python -m benchmarks.cpu_floors [MODEL]`.

The tower's floor is its arithmetic at the speed of torch's large products, with its linear layers
in 8 bits under int8. A decode step's floor is one read of its weights. Each time is the best of
several, and each takes turns with its floor.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from triptych.models.checkpoint import Checkpoint
from triptych.models.encoders.pixels import PIXELS
from triptych.models.loading import load_encoder, load_language_model
from triptych.runner.batch import pack
from triptych.runner.block_tables import BlockTables
from triptych.runner.cpu.quantisation import quantise
from triptych.runner.cpu.tower import use_native_layers
from triptych.runner.fast_paths import FastPaths
from triptych.runner.hf import ATTENTION
from triptych.runner.interface import RunnerInputs
from triptych.runner.plan import Chunk
from triptych.runner.selection import choose_runner
from triptych.runner.self_test import trial_sequence
from triptych.settings import DEFAULT_MODEL, EncoderSettings

CPU = torch.device("cpu")
SETTINGS = ("float32", "bfloat16", "int8")
SIDE = 2048  # of the large product
PROMPT_TOKENS = 81


def best_seconds(rounds: int, *calls: Callable[[], object]) -> list[float]:
    best = [float("inf")] * len(calls)
    for _ in range(rounds):
        for index, call in enumerate(calls):
            started = time.perf_counter()
            call()
            best[index] = min(best[index], time.perf_counter() - started)
    return best


def load(loader: Callable[..., Any], checkpoint: Checkpoint, setting: str, *more: str) -> Any:
    model = loader(checkpoint, getattr(torch, setting.replace("int8", "bfloat16")), CPU, *more)
    if setting == "int8":
        quantise(model, torch.float32)
    return model


def tower_call(checkpoint: Checkpoint, model: Any) -> Callable[[], object]:
    side = checkpoint.config.vision_config.image_size
    tile = {PIXELS: torch.randn(1, 3, side, side).to(next(model.parameters()).dtype)}
    return partial(checkpoint.family.images.embed_tiles, model, tile)


def measure_tower(checkpoint: Checkpoint, setting: str) -> tuple[float, float]:
    plain = load(load_encoder, checkpoint, "float32")
    plain.config.vision_config._attn_implementation = "eager"  # whose products are counted
    with FlopCounterMode(display=False) as counter:
        tower_call(checkpoint, plain)()
    linear = sum(n for op, n in counter.get_flop_counts()["Global"].items() if "addmm" in str(op))
    model = load(load_encoder, checkpoint, setting)
    use_native_layers(model, checkpoint.family.images.packs_images, FastPaths(True))
    floats = torch.randn(SIDE, SIDE)
    narrow = floats.to({"int8": torch.int8, "bfloat16": torch.bfloat16}.get(setting, torch.float32))
    product = torch._int_mm if setting == "int8" else torch.mm
    blocked = floats.to_mkldnn()  # oneDNN's, since MKL leaves AVX-512 unused on AMD's processors
    seconds, in_its_type, *float32s = best_seconds(
        4,
        tower_call(checkpoint, model),
        lambda: product(narrow, narrow.T),
        lambda: floats @ floats,
        lambda: torch.nn.functional.linear(blocked, blocked),
    )
    for_linear = min(in_its_type, *float32s)
    for_others = for_linear if setting == "bfloat16" else min(float32s)
    work = linear * for_linear + (counter.get_total_flops() - linear) * for_others
    return seconds, work / (2 * SIDE**3)


def measure_steps(checkpoint: Checkpoint, setting: str) -> tuple[float, float, float]:
    """A prompt's seconds, one token's, and those of reading the weights."""
    family, model = checkpoint.family, load(load_language_model, checkpoint, setting, ATTENTION)
    dtype = torch.bfloat16 if setting == "bfloat16" else torch.float32
    layout = family.cache_layout(16, dtype.itemsize)
    inputs = RunnerInputs(model, family, torch.zeros(32, *layout.block_shape, dtype=dtype), None)
    runner: Any = choose_runner(inputs, FastPaths(True), 1, PROMPT_TOKENS)
    sequence = trial_sequence([100] * PROMPT_TOKENS, family.position_axes, layout, count())
    prompt, token = (
        pack([Chunk(sequence, start, PROMPT_TOKENS)], BlockTables(layout, CPU))
        for start in (0, PROMPT_TOKENS - 1)
    )
    weights = torch.ones(runner.weight_bytes // 4)
    [reading] = best_seconds(5, partial(runner, prompt))
    writing, floor = best_seconds(40, partial(runner, token), weights.sum)
    return reading, writing, floor


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="one that takes tiles")
    parser.add_argument("--settings", nargs="+", default=SETTINGS, choices=SETTINGS)
    arguments = parser.parse_args()
    checkpoint = Checkpoint.from_settings(EncoderSettings(model=arguments.model))
    print("| Setting | One tile, s | Of its floor | A prompt, ms | One token, ms | Of its floor |")
    print("|---" * 6 + "|")
    for setting in arguments.settings:
        tower, tower_floor = measure_tower(checkpoint, setting)
        prompt, token, token_floor = measure_steps(checkpoint, setting)
        steps = f"{1000 * prompt:.0f} | {1000 * token:.1f} | {token_floor / token:.0%}"
        print(f"| {setting} | {tower:.2f} | {tower_floor / tower:.0%} | {steps} |", flush=True)


if __name__ == "__main__":
    main()
