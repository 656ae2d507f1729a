"""Runners on a tiny checkpoint, with no service, no NIXL and no CuPy around them."""

import os
import random
from itertools import count

import torch

from triptych.engine.sequence import Sequence
from triptych.memory.layout import CacheLayout, FullKv
from triptych.models.checkpoint import Checkpoint
from triptych.models.loading import load_language_model
from triptych.protocol.block_keys import BlockKeys
from triptych.protocol.sampling_params import SamplingParams
from triptych.runner.batch import pack
from triptych.runner.block_tables import BlockTables
from triptych.runner.fast_paths import check_close
from triptych.runner.gpu.comparisons import comparing_attention, comparing_layers, comparing_states
from triptych.runner.gpu.graphs import GraphRunner
from triptych.runner.hf import ATTENTION, HfRunner
from triptych.runner.interface import RunnerInputs
from triptych.runner.plan import Chunk
from triptych.runner.sampling.transcript import Transcript
from triptych.runner.self_test import trial_sequence

IS_EMULATED = os.environ.get("TEST_DEVICE") == "emulated"  # `make test-gpu-engine` sets it
DEVICE = torch.device("cpu" if IS_EMULATED else os.environ.get("TEST_DEVICE", "cpu"))
IMAGE_ROWS = 8


def runner_inputs(folder, block_size=16, dtype=torch.float32, device=DEVICE, tokens=2048):
    checkpoint = Checkpoint(folder)
    model = load_language_model(checkpoint, dtype, device, ATTENTION)
    layout = checkpoint.family.cache_layout(block_size, dtype.itemsize)
    rows = layout.unslid_rows(tokens) + 20 * layout.state_rows
    cache = torch.empty(rows, *layout.block_shape, dtype=dtype, device=device)
    width = sum(torch.Size(each).numel() for each in checkpoint.family.embedding_shapes.values())
    embeddings = torch.randn(IMAGE_ROWS, width, generator=torch.Generator().manual_seed(0))
    return RunnerInputs(model, checkpoint.family, cache, embeddings.to(device, dtype))


def plain_layout(block_size):
    return CacheLayout([FullKv(1, 1)], block_size, 4)


def transcript(length, max_tokens=1, seed=0, **sampling):
    return Transcript(
        [1] * length, length, SamplingParams(max_tokens, seed, **sampling), frozenset()
    )


def sequence(length, max_tokens=1, seed=0, axes=1, **sampling):
    return Sequence(
        transcript(length, max_tokens, seed, **sampling),
        [list(range(axis, axis + length)) for axis in range(axes)],
        BlockKeys(4, b"", {}),
    )


def steps(inputs, ends):
    """`ends` has, for each sequence, how far it has come after each step. Blocks are shuffled."""
    rng, capacity = random.Random(0), len(inputs.cache)
    free, chunks = iter(rng.sample(range(capacity), capacity)), [[] for _ in ends[0]]
    for own_ends in ends:
        token_ids = rng.choices(range(256), k=own_ends[-1])
        each = trial_sequence(token_ids, inputs.family.position_axes, inputs.layout, free)
        each.image_positions, each.image_rows = [1, 2, 4], [5, 0, 7]
        each.image_spans = [range(1, 3), range(4, 5)]
        for step, start, end in zip(chunks, (0, *own_ends), own_ends, strict=False):
            if start < end:
                step.append(Chunk(each, start, end))
    return [pack(step, BlockTables(inputs.layout, inputs.cache.device)) for step in chunks]


# Chunks of prompts beside answers, a chunk edge inside an image, and then only answers.
MIXED = [(2, 150, 151, 152), (70, 71, 72, 73), (0, 1, 9, 10), (30, 30, 99, 100), (5, 6, 6, 7)]


@torch.inference_mode()
def results(runner, inputs, batches):
    """The logits, and every slot of the pool. NaN marks those that nobody may read or write."""
    inputs.cache.fill_(torch.nan)
    logits = torch.cat([runner(batch) for batch in batches])
    return logits, inputs.cache.transpose(1, 2).flatten(0, 1).clone()


def assert_matches_stock(make_runner, inputs, ends=MIXED):
    with torch.inference_mode():  # as a worker packs them, and as the compiled code expects
        batches = steps(inputs, ends)
    expected = results(HfRunner(inputs), inputs, batches)
    runner = make_runner(inputs)
    if inputs.cache.dtype != torch.float32:  # each part by itself, or rounding would hide all else
        if isinstance(runner, GraphRunner):
            plain = results(runner.without_graphs(), inputs, batches)
            assert_same_results(results(runner, inputs, batches), plain, inputs, batches)
            runner = runner._step
        results(comparing_layers(runner), inputs, batches)
        results(comparing_states(runner), inputs, batches)
        runner = comparing_attention(runner)
    assert_same_results(results(runner, inputs, batches), expected, inputs, batches)


def assert_same_results(found, expected, inputs, batches):
    check_close("logits", found[0], expected[0])
    # A state is in float32 whatever the pool's dtype, and either half of one may look like NaN.
    is_state = torch.zeros(len(inputs.cache), dtype=torch.bool, device=inputs.cache.device)
    for rows in (batch.state_rows for batch in batches if batch.state_rows is not None):
        is_state[rows] = True
    is_state = is_state.repeat_interleave(inputs.layout.block_size)
    slots = found[1].flatten(1), expected[1].flatten(1)
    kinds = {"keys and values": [each[~is_state] for each in slots]}
    if is_state.any():
        kinds["states"] = [each[is_state].view(torch.float32) for each in slots]
    for name, (ours, theirs) in kinds.items():
        assert torch.equal(ours.isnan(), theirs.isnan())
        is_used = theirs.nan_to_num().any(dim=1)
        check_close(name, *(each[is_used].nan_to_num().to(inputs.cache) for each in (ours, theirs)))


def one_by_one_and_drafted(runner, inputs, start=120, end=139):
    """The logits of the same tokens: in a step each, and in one step as a draft."""
    token_ids = random.Random(0).choices(range(256), k=end)
    each = trial_sequence(token_ids, inputs.family.position_axes, inputs.layout, count())

    def run(chunk):
        return runner(pack([chunk], BlockTables(inputs.layout, inputs.cache.device)))

    inputs.cache.fill_(torch.nan)
    run(Chunk(each, 0, start))
    drafted = run(Chunk(each, start, end, draft=token_ids[start + 1 :]))
    return torch.cat([run(Chunk(each, at, at + 1)) for at in range(start, end)]), drafted
