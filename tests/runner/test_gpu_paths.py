"""What can be checked of the GPU's fast paths without one."""

import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import count
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
import triton.language as tl
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import KernelInterface

from tests.support.checkpoints import FAMILIES, WITH_EXPERTS, case
from tests.support.emulation import H100
from tests.support.processes import ROOT
from tests.support.runners import (
    MIXED,
    assert_matches_stock,
    one_by_one_and_drafted,
    plain_layout,
    results,
    runner_inputs,
    sequence,
    steps,
    transcript,
)
from triptych.runner.attention import triton_kernel
from triptych.runner.attention.paged import PagedAttention
from triptych.runner.batch import DrawnTokens, pack
from triptych.runner.block_tables import BlockTables
from triptych.runner.experts import choose_experts_kernel, expert_layers
from triptych.runner.gpu.graphs import GraphRunner, bucket_sizes, largest_graph
from triptych.runner.hf import HfRunner
from triptych.runner.plan import Chunk
from triptych.runner.sampling.sampler import draw
from triptych.runner.self_test import trial_sequence

CUDA = torch.device("cuda", 0)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.counts[operation.overloadpacket.__name__] += 1
        return operation(*arguments, **options or {})


@pytest.fixture(autouse=True)
def small_gpu(monkeypatch):
    """Each program takes Triton's interpreter some milliseconds."""
    gpu = SimpleNamespace(multi_processor_count=1, shared_memory_per_block_optin=0)
    monkeypatch.setattr(triton_kernel, "_gpu", lambda device: gpu)
    return gpu


@pytest.mark.parametrize(
    ("family", "block_size"), [("llava_next", 16), ("qwen2_5_vl", 256), ("qwen3_vl", 5)]
)
def test_the_kernel_under_tritons_interpreter(tiny, family, block_size):
    with_kernel = partial(HfRunner, attention=triton_kernel.TritonAttention)
    assert_matches_stock(with_kernel, runner_inputs(tiny(family), block_size))


def test_flas_own_kernels_under_tritons_interpreter(tiny, monkeypatch):
    """Prompts that end inside a chunk, answers beside them, and a graph's padding."""
    from triptych.runner.gpu.delta_net import DeltaNetStates

    def graphs(inputs):
        runner = HfRunner(inputs, states=DeltaNetStates)
        return GraphRunner(reading_lengths(runner), inputs, 4, record=lambda work: work)

    def tensor_range(*bounds):  # a compiled loop counts in tensors, and fla relies on that
        return (tl.full([], each, tl.int32) for each in range(*bounds))

    monkeypatch.setattr("fla.ops.common.chunk_delta_h.range", tensor_range, raising=False)
    monkeypatch.setattr(Autotuner, "_bench", lambda *arguments, **options: [0.0])
    monkeypatch.setattr(Autotuner, "check_disk_cache", lambda self, key, configs, bench: bench())
    ends = [(2, 3, 4, 5), (70, 73, 74, 75), (1, 9, 10, 11)]
    assert_matches_stock(graphs, runner_inputs(tiny("qwen3_5_shallow")), ends)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
@torch.inference_mode()
def test_a_draft_is_checked_by_a_graph(tiny, family):
    inputs, lengths = runner_inputs(tiny(family)), set()
    plain = reading_lengths(HfRunner(inputs))

    def step(batch):
        lengths.update(batch.query_lengths)
        return plain(batch)

    runner = GraphRunner(step, inputs, 32, record=lambda work: work)
    torch.testing.assert_close(*one_by_one_and_drafted(runner, inputs), atol=1e-3, rtol=0)
    assert lengths == {1, 120}


def reading_lengths(runner):
    """Plain attention wants the contexts' lengths on the host, where a graph does not have them."""
    return lambda batch: runner(replace(batch, context_lengths=batch.context_ends.tolist()))


@pytest.mark.parametrize("family", ["gemma4", "gemma4_moe"])
def test_the_kernel_with_windows_shared_layers_and_images_that_look_ahead(tiny, family):
    ends = [(6, 70, 71), (50, 51, 52)]
    with_kernel = partial(HfRunner, attention=triton_kernel.TritonAttention)
    assert_matches_stock(with_kernel, runner_inputs(tiny(family)), ends)


@pytest.mark.parametrize("window", [0, 300])
def test_a_long_context_is_split_and_merged(window, small_gpu):
    """The shorter contexts leave some of their splits empty."""
    torch.manual_seed(0)
    lengths, tables = [1100, 1, 257], BlockTables(plain_layout(16), torch.device("cpu"))
    cache, free = torch.full((90, 1, 16, 2, 1, 16), torch.nan), torch.randperm(90).tolist()
    sequences = [sequence(length) for length in lengths]
    for each in sequences:
        each.block_table = [free.pop() for _ in range(-(-len(each) // 16))]
    slots = pack([Chunk(each, 0, len(each)) for each in sequences], tables).slot_mapping
    cache[slots // 16, 0, slots % 16] = torch.randn(len(slots), 2, 1, 16)
    batch = pack([Chunk(each, len(each) - 1, len(each)) for each in sequences], tables)
    query, entries = torch.randn(3, 3, 16), torch.randn(3, 2, 1, 16)
    expected = PagedAttention(cache, batch)(0, query, entries, 0.5, window)
    small_gpu.multi_processor_count = 6
    assert triton_kernel._count_splits(3, query.device) == 4
    found = triton_kernel.paged_attention(query, cache.select(1, 0), batch, 0.5, window)
    torch.testing.assert_close(found, expected)


def test_an_h100s_tiles_for_a_head_of_512(small_gpu):
    torch.manual_seed(0)
    small_gpu.shared_memory_per_block_optin = H100.shared_memory_per_block_optin
    each = trial_sequence([1] * 70, 1, plain_layout(16), count())
    batch = pack([Chunk(each, 0, 70)], BlockTables(plain_layout(16), torch.device("cpu")))
    cache = torch.full((5, 1, 16, 2, 1, 512), torch.nan).half()
    arguments = 0, torch.randn(70, 2, 512).half(), torch.randn(70, 2, 1, 512).half(), 0.05, None
    found = triton_kernel.TritonAttention(cache, batch)(*arguments)
    torch.testing.assert_close(found, PagedAttention(cache, batch)(*arguments), atol=3e-3, rtol=0)


def test_the_kernel_compiles_for_real_gpus(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    command = [sys.executable, "-m", "tests.runner.triton_offline"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    kernels = [SimpleNamespace(**json.loads(line)) for line in result.stdout.splitlines()]
    assert len(kernels) == 10  # a decode step has two
    for each in kernels:
        assert each.shared_bytes <= each.most_shared_bytes, each
        if each.capability == 90:
            assert each.uses_wgmma == each.is_for_prompts, each
            assert each.spilled_bytes <= (512 if each.head_size == 512 else 0), each


def test_a_mixed_step_launches_few_idle_programs(monkeypatch):
    class Kernel:
        def __getitem__(self, grid):
            grids.append(grid)
            return lambda *arguments, **options: None

    grids, lengths = [], [*[1] * 255, 7937]
    monkeypatch.setattr(triton_kernel, "_attend", Kernel())
    batch = MagicMock(query_lengths=lengths)
    query, cache = torch.empty(8192, 28, 128, device="meta"), torch.empty(1, 16, 2, 4, 128)
    triton_kernel.paged_attention(query, cache, batch, 1, 0)
    busy = sum(-(-7 * each // 64) for each in lengths)
    assert grids == [(1152, 4)]
    assert busy == 1124


@pytest.mark.parametrize(
    ("most", "expected"), [(1, [1]), (6, [1, 2, 4, 6]), (48, [1, 2, 4, 8, 16, 32, 48])]
)
def test_buckets(most, expected):
    assert bucket_sizes(most) == expected
    assert bucket_sizes(10_000)[-2:] == [496, 512]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5", "gemma4"])
def test_padding_changes_no_logit_and_no_slot(tiny, family):
    """A graph sees only its fixed tensors, and so does the step that stands in for one here."""
    inputs, sizes = runner_inputs(tiny(family)), []
    stock = reading_lengths(HfRunner(inputs))

    def step(batch):
        sizes.append(len(batch.token_ids))
        return stock(batch)

    def graphs(inputs):
        runner = GraphRunner(step, inputs, 10, record=lambda work: work)
        sizes.clear()
        return runner

    # After the prompts, one answer ends at each step.
    ends = [[min(6 + 3 * at + step, 7 + 4 * at) for step in range(12)] for at in range(11)]
    assert_matches_stock(graphs, inputs, ends)
    assert sizes[1:] == [11, 10, 10, 8, 8, 8, 8, 4, 4, 2, 1]


@pytest.fixture
def fake_gpu(monkeypatch):
    """Tensors without values: mixing devices fails, and so does any wait for a result."""

    def attention(query, cache, batch, scale, window):
        read = query, cache, batch.block_tables, batch.query_starts, batch.context_ends
        assert {each.device for each in read} == {CUDA}
        return torch.empty_like(query)

    monkeypatch.setattr(triton_kernel, "paged_attention", attention)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)  # it needs a driver
    monkeypatch.setattr(
        KernelInterface, "__getitem__", lambda *grid: lambda *_, **__: None
    )  # fla's
    # An H100.
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    return FakeTensorMode(allow_non_fake_inputs=True)


def moved(inputs):
    for module in inputs.model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is not None:
                    tensors[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device=CUDA)
    inputs = replace(inputs, cache=inputs.cache.to(CUDA), embeddings=inputs.embeddings.to(CUDA))
    choose_experts_kernel(inputs)
    return inputs


@pytest.mark.parametrize("family", [*map(case, FAMILIES)])
def test_the_step_stays_on_the_device_and_never_waits_for_it(tiny, family, fake_gpu):
    inputs = runner_inputs(tiny(family), dtype=torch.bfloat16)
    with fake_gpu:
        inputs = moved(inputs)
        step, batches = HfRunner(inputs, triton_kernel.TritonAttention), steps(inputs, MIXED)
        logits, _ = results(GraphRunner(step, inputs, 8, lambda work: work), inputs, batches)
        assert (logits.device, len(logits)) == (CUDA, 17)
        with pytest.raises(RuntimeError, match="device"):
            step(replace(batches[0], positions=batches[0].positions.cpu()))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_stock_layers_never_wait_for_the_device_in_a_decode_step(tiny, family, fake_gpu):
    inputs = runner_inputs(tiny(family), dtype=torch.bfloat16)
    with fake_gpu:
        inputs = moved(inputs)
        each = trial_sequence([1] * 9, inputs.family.position_axes, inputs.layout, count())
        drawn = DrawnTokens(torch.zeros(1, dtype=torch.long, device=CUDA), {each: 0})
        batch = pack([Chunk(each, 9, 10)], BlockTables(inputs.layout, CUDA), drawn)
        logits, _ = results(HfRunner(inputs, triton_kernel.TritonAttention), inputs, [batch])
        assert (logits.device, len(logits)) == (CUDA, 1)


@pytest.mark.parametrize(
    ("family", "generation", "largest"),
    [("qwen3_5", 8, 64), ("qwen3_5_moe", 8, 16), ("qwen3_5_moe", 9, 64)],
)
def test_graphs_that_would_copy_experts_stay_small(
    tiny, fake_gpu, monkeypatch, family, generation, largest
):
    inputs = runner_inputs(tiny(family), dtype=torch.bfloat16)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 0))
    with fake_gpu:
        assert largest_graph(moved(inputs), 64) == largest


@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_an_h100_runs_even_one_tokens_experts_as_a_grouped_product(tiny, family, fake_gpu):
    inputs = runner_inputs(tiny(family), dtype=torch.bfloat16)
    with fake_gpu:
        inputs = moved(inputs)
        each = trial_sequence([1] * 9, inputs.family.position_axes, inputs.layout, count())
        batch = pack([Chunk(each, 8, 9)], BlockTables(inputs.layout, CUDA))
        with Operations() as operations:
            results(HfRunner(inputs, triton_kernel.TritonAttention), inputs, [batch])
    assert operations.counts["_grouped_mm"] == 2 * len(expert_layers(inputs.model)) > 0


def test_sampling_stays_on_the_device_and_never_waits_for_it(fake_gpu):
    options = [
        {"temperature": 0, "logprobs": 2, "min_tokens": 1, "stop_token_ids": frozenset([3])},
        {"top_k": 5, "top_p": 0.5, "min_p": 0.1, "logit_bias": {4: 1.0}},
        {"top_p": 0.5, "repetition_penalty": 1.1, "presence_penalty": 1, "frequency_penalty": 1},
    ]
    with fake_gpu:
        logits = torch.empty(3, 300, dtype=torch.bfloat16, device=CUDA)
        drawn = draw(logits, [transcript(4, **each) for each in options])
        assert (drawn.token_ids.device, drawn.reported[1].shape) == (CUDA, (1, 3))
        with pytest.raises(RuntimeError):
            drawn.token_ids.tolist()
