"""What can be checked of the GPU's fast paths without one."""

import subprocess
import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import count

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.checkpoints import FAMILIES, WITH_EXPERTS, case
from tests.support.processes import ROOT
from tests.support.runners import (
    MIXED,
    assert_matches_stock,
    plain_layout,
    results,
    runner_inputs,
    sequence,
    steps,
    transcript,
)
from triptych.runner import selection
from triptych.runner.attention import triton_kernel
from triptych.runner.attention.paged import PagedAttention
from triptych.runner.batch import DrawnTokens, pack
from triptych.runner.block_tables import BlockTables
from triptych.runner.experts import choose_experts_kernel, expert_layers
from triptych.runner.fast_paths import FastPaths
from triptych.runner.gpu.fused import FusedRunner
from triptych.runner.gpu.graphs import GraphRunner, bucket_sizes, largest_graph
from triptych.runner.hf import HfRunner
from triptych.runner.plan import Chunk
from triptych.runner.sampling.sampler import draw
from triptych.runner.self_test import SelfTest, trial_sequence

CUDA = torch.device("cuda", 0)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.counts[operation.overloadpacket.__name__] += 1
        return operation(*arguments, **options or {})


@pytest.mark.parametrize(
    ("family", "block_size"), [("llava_next", 16), ("qwen2_5_vl", 256), ("qwen3_vl", 5)]
)
def test_the_fused_step_under_tritons_interpreter(tiny, family, block_size):
    assert_matches_stock(FusedRunner, runner_inputs(tiny(family), block_size))


@pytest.mark.parametrize("family", ["gemma4", "gemma4_moe"])
def test_the_kernel_with_windows_shared_layers_and_images_that_look_ahead(tiny, family):
    ends = [(6, 70, 71), (50, 51, 52)]
    with_kernel = partial(HfRunner, attention=triton_kernel.TritonAttention)
    assert_matches_stock(with_kernel, runner_inputs(tiny(family)), ends)


@pytest.mark.parametrize("window", [0, 300])
def test_a_long_context_is_split_and_merged(window, monkeypatch):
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
    query, key, value = torch.randn(3, 3, 16), torch.randn(3, 1, 16), torch.randn(3, 1, 16)
    expected = PagedAttention(cache, batch)(0, query, key, value, 0.5, window)
    monkeypatch.setattr(triton_kernel, "_processors", lambda device: 6)
    assert triton_kernel._count_splits(3, query.device) == 4
    found = triton_kernel.paged_attention(query, cache.select(1, 0), batch, 0.5, window)
    torch.testing.assert_close(found, expected)


def test_the_kernel_compiles_for_real_gpus(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    command = [sys.executable, "-m", "tests.runner.triton_offline"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    shared_bytes = list(map(int, result.stdout.split()))
    assert len(shared_bytes) == 7  # a decode step has two kernels
    assert max(shared_bytes) <= 99 * 1024  # all that a consumer card has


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
    stock = HfRunner(inputs)

    def step(batch):
        sizes.append(len(batch.token_ids))
        return stock(replace(batch, context_lengths=batch.context_ends.tolist()))

    def graphs(inputs):
        runner = GraphRunner(step, inputs, 10, record=lambda work: work)
        sizes.clear()
        return runner

    # After the prompts, one answer ends at each step.
    ends = [[min(6 + 3 * at + step, 7 + 4 * at) for step in range(12)] for at in range(11)]
    assert_matches_stock(graphs, inputs, ends)
    assert sizes[1:] == [11, 10, 10, 8, 8, 8, 8, 4, 4, 2, 1]


def test_when_graphs_cannot_be_recorded_the_fused_step_stays(tiny, monkeypatch):
    monkeypatch.setattr("triptych.runner.self_test.MAX_PROMPT_TOKENS", 8)  # the interpreter is slow
    with torch.inference_mode():
        inputs, paths = runner_inputs(tiny("llava")), FastPaths(enabled=True)
        runner = selection._on_gpu(inputs, SelfTest(inputs), paths, 4)
    assert isinstance(runner, FusedRunner)
    assert [bool(problem) for problem in paths.problems.values()] == [False, True]


def test_a_model_that_the_fused_step_cannot_run_keeps_the_kernel_and_graphs(tiny, monkeypatch):
    monkeypatch.setattr("triptych.runner.self_test.MAX_PROMPT_TOKENS", 8)
    monkeypatch.setattr(selection, "GraphRecorder", lambda: lambda work: work)
    inputs, paths = runner_inputs(tiny("qwen3_vl")), FastPaths(enabled=True)
    inputs.model.get_decoder().config.hidden_act = "another"
    with torch.inference_mode():
        runner = selection._on_gpu(inputs, SelfTest(inputs), paths, 4)
    assert isinstance(runner, GraphRunner)
    in_use = [name for name, problem in paths.problems.items() if not problem]
    assert in_use == ["attention kernel", "CUDA graphs"]


@pytest.fixture
def fake_gpu(monkeypatch):
    """Tensors without values: mixing devices fails, and so does any wait for a result."""

    def attention(query, cache, batch, scale, window):
        read = query, cache, batch.block_tables, batch.query_starts, batch.context_ends
        assert {each.device for each in read} == {CUDA}
        return torch.empty_like(query)

    monkeypatch.setattr(triton_kernel, "paged_attention", attention)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)  # it needs a driver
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
        if family == "qwen3_vl_moe":  # transformers adds deepstack features by a mask, which waits
            inputs = replace(inputs, embeddings=None)
        step, batches = HfRunner(inputs, triton_kernel.TritonAttention), steps(inputs, MIXED)
        if inputs.family.fits_fused_steps:
            step = FusedRunner(inputs)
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
