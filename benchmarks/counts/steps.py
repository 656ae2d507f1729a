"""Starts a model as a worker on a GPU would, and then counts some of its steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, cast

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

from benchmarks.counts.fake_gpu import CUDA, FakeGpu, fake_gpu, move_weights
from benchmarks.counts.tally import Tally
from benchmarks.gpu.floors import Floors, Hardware
from benchmarks.gpu.shapes import SHAPES
from triptych.memory.pool import Pool
from triptych.models.encoders.image import ImageEncoder
from triptych.models.encoders.pixels import PIXELS
from triptych.models.families.registry import family_for
from triptych.models.family import Family
from triptych.multimodal.item import Pixels
from triptych.protocol.sampling_params import SamplingParams
from triptych.runner.batch import pack
from triptych.runner.block_tables import BlockTables
from triptych.runner.fast_paths import FastPaths
from triptych.runner.hf import ATTENTION
from triptych.runner.interface import RunnerInputs
from triptych.runner.plan import Chunk
from triptych.runner.sampling.filters import apply_filters
from triptych.runner.selection import choose_runner
from triptych.runner.self_test import trial_sequence
from triptych.runner.vision.selection import speed_up_tower
from triptych.runner.vision.tower import VisionTower

DTYPE = torch.bfloat16
BLOCK_SIZE = 16
STREAMS = (1, 8, 64)
CONTEXT_TOKENS = 1024
PROMPT_TOKENS = 8192
PHOTOGRAPHS = ((1280, 720), (4032, 3024))
POOL_ROWS = 20_000


@dataclass
class Counts:
    """One model's steps."""

    problems: dict[str, str]  # of the fast paths that a worker would do without
    decode: dict[int, Tally]  # by streams
    needed_bytes: dict[int, float]
    prefill: Tally
    top_p: Tally
    tower: list[Tally]  # for each of the photographs
    pixels: list[int]  # the values that it reads of each
    tower_layers: int


def count_model(shapes: str) -> Counts:
    processor, config = SHAPES[shapes](None)
    floors = Floors(config, Hardware("", DTYPE.itemsize, math.inf, math.inf))
    with TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        family = family_for(config.model_type)(Path(folder), config)
        photographs = [_photograph(family.images, size) for size in PHOTOGRAPHS]
    with torch.device("meta"):
        attention = {"text_config": ATTENTION, "vision_config": "sdpa"}
        model = AutoModelForImageTextToText.from_config(
            config, attn_implementation=attention
        ).eval()
    paths, text = FastPaths(enabled=True), config.text_config
    with fake_gpu() as gpu:
        move_weights(model, DTYPE)
        with torch.inference_mode():
            tally = Tallies(gpu, getattr(text, "num_experts_per_tok", 1))
            decode, prefill = _count_language_model(model, family, paths, tally)
            scores = torch.empty(max(STREAMS), text.vocab_size, device=CUDA)
            options = [SamplingParams(max_tokens=1, seed=0, top_p=0.9)] * len(scores)
            top_p = tally(lambda: apply_filters(scores, options))
            del model.model.language_model
            tower = _count_tower(model, family, paths, tally, photographs)
    return Counts(
        problems={name: problem for name, problem in paths.problems.items() if problem},
        decode=decode,
        needed_bytes={
            each: floors.token_items(CONTEXT_TOKENS, each) * DTYPE.itemsize for each in STREAMS
        },
        prefill=prefill,
        top_p=top_p,
        tower=tower,
        pixels=[each.tiles[0][PIXELS].numel() for each in photographs],
        tower_layers=config.vision_config.num_hidden_layers,
    )


@dataclass
class Tallies:
    """Gives each piece of work a new tally."""

    gpu: FakeGpu
    chosen_experts: int

    def __call__(self, work: Callable[[], object]) -> Tally:
        self.gpu.tally = tally = Tally(CONTEXT_TOKENS, self.chosen_experts)
        work()
        self.gpu.tally = Tally()
        return tally


def _count_language_model(
    model: Any, family: Family, paths: FastPaths, tally: Tallies
) -> tuple[dict[int, Tally], Tally]:
    layout = family.cache_layout(BLOCK_SIZE, DTYPE.itemsize)
    cache = torch.empty(POOL_ROWS, *layout.block_shape, dtype=DTYPE, device=CUDA)
    runner = choose_runner(
        RunnerInputs(model, family, cache, _embedding_rows(family)),
        paths,
        max(STREAMS),
        PROMPT_TOKENS,
    )

    def step(sequences: int, start: int, end: int) -> Tally:
        each = trial_sequence([0] * end, family.position_axes, layout, count())
        each.image_positions = each.image_rows = list(range(10, 1000))
        batch = pack([Chunk(each, start, end)] * sequences, BlockTables(layout, CUDA))
        return tally(lambda: runner(batch))

    decode = {each: step(each, CONTEXT_TOKENS - 1, CONTEXT_TOKENS) for each in STREAMS}
    return decode, step(1, 0, PROMPT_TOKENS)


def _photograph(images: ImageEncoder, size: tuple[int, int]) -> Pixels:
    tiles = images.split_into_tiles(Image.new("RGB", size), low_detail=False)
    return Pixels(images, tiles, images.normalisation, None, size)


def _count_tower(
    model: Any, family: Family, paths: FastPaths, tally: Tallies, photographs: list[Pixels]
) -> list[Tally]:
    # Its one wait, for the batch's end, is not counted.
    pool = SimpleNamespace(rows=_embedding_rows(family), synchronize=lambda: None)
    tower = VisionTower(model, cast(Pool, pool), save=None)
    speed_up_tower(tower, family.images, paths)

    def encode(photograph: Pixels) -> Tally:
        rows = list(range(family.images.expand(*photograph.size, low_detail=False).rows))
        return tally(lambda: tower.encode([photograph], [rows]))

    return list(map(encode, photographs))


def _embedding_rows(family: Family) -> torch.Tensor:
    width = sum(map(math.prod, family.embedding_shapes.values()))
    return torch.empty(POOL_ROWS, width, dtype=DTYPE, device=CUDA)
