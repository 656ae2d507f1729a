"""The runner that a worker would choose, on a CPU or, under `make test-gpu`, on a GPU."""

from functools import partial

import pytest
import torch

from tests.support.checkpoints import FAMILIES
from tests.support.emulation import emulate_gpu, forbid_plain_fallback
from tests.support.reference import assert_same_tokens, reference_for
from tests.support.runners import (
    DEVICE,
    IS_EMULATED,
    assert_matches_stock,
    plain_layout,
    runner_inputs,
    sequence,
)
from triptych import message
from triptych.errors import StartupError
from triptych.runner.batch import pack
from triptych.runner.block_tables import BlockTables
from triptych.runner.fast_paths import FastPaths
from triptych.runner.gpu.selection import gpu_runner
from triptych.runner.plan import Chunk
from triptych.runner.sampling.sampler import sample
from triptych.runner.selection import choose_runner

ON_GPU = DEVICE.type == "cuda" or IS_EMULATED
DTYPES = [torch.float32, torch.bfloat16, torch.float16] if ON_GPU else [torch.float32]
if IS_EMULATED:
    DTYPES = [torch.bfloat16]


@pytest.fixture(autouse=True)
def device(monkeypatch):
    if IS_EMULATED:
        emulate_gpu(monkeypatch, with_inductor=True)
    forbid_plain_fallback(monkeypatch)


@torch.inference_mode()
def chosen(inputs):
    choose = gpu_runner if IS_EMULATED else choose_runner
    runner = choose(inputs, paths := FastPaths(enabled=True), most_sequences=20, most_tokens=512)
    lost = {name: problem for name, problem in paths.problems.items() if problem}
    if inputs.layout.state and inputs.layout.block_size == 1 and ON_GPU:
        assert "with this --block-size" in lost.pop("recurrent kernels")
        assert "need the recurrent kernels" in lost.pop("compiled layers")
    assert not lost
    assert ("CUDA graphs" in paths.problems) == ON_GPU
    assert ("native step" in paths.problems) == (inputs.family.fits_native_step and not ON_GPU)
    return runner


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("block_size", [1, 16, 256])
@pytest.mark.parametrize("family", FAMILIES)
def test_it_matches_the_stock_runner(tiny, family, block_size, dtype):
    def keeping_the_images(inputs):
        images, runner = inputs.embeddings.clone(), chosen(inputs)
        inputs.embeddings.copy_(images)
        return runner

    assert_matches_stock(keeping_the_images, runner_inputs(tiny(family), block_size, dtype))


@pytest.mark.parametrize("tokens", [4, 16, 100])
def test_a_very_small_pool_still_gets_it(tiny, tokens):
    assert chosen(runner_inputs(tiny("llava"), block_size=4, tokens=tokens))


@pytest.mark.parametrize("family", ["llava", "llava_next", "qwen3_vl"])
@torch.inference_mode()
def test_greedy_tokens_equal_generates_as_the_batch_shrinks(tiny, family):
    inputs, reference = runner_inputs(tiny(family), tokens=19 * 128), reference_for(tiny(family))
    runner, cases = chosen(inputs), []
    for at in range(19):
        encoded = reference.inputs([message("user", f"Case {at}. " * (1 + at % 5))])
        prompt = encoded["input_ids"][0].tolist()
        each = sequence(len(prompt), max_tokens=2 + at, temperature=0)
        each.transcript.token_ids[:], each.block_table = prompt, list(range(8 * at, 8 * at + 8))
        each.prompt_positions *= inputs.family.position_axes
        cases.append((each, reference.generate(encoded, 2 + at, eos_token_id=None)))
    tables = BlockTables(plain_layout(16), DEVICE)
    while running := [each for each, _ in cases if not each.transcript.finish]:
        batch = pack([Chunk(each, each.computed, len(each)) for each in running], tables)
        tokens = sample(runner(batch), [each.transcript for each in running])
        for each, token in zip(running, tokens, strict=True):
            each.computed = len(each)
            each.transcript.append(*token)
    for each, expected in cases:
        assert_same_tokens(each.transcript.token_ids[each.transcript.prompt_length :], *expected)


@pytest.mark.parametrize("argument", [{"softcap": 30.0}, {"is_causal": False}], ids=str)
def test_an_attention_argument_that_is_not_served_is_refused_at_start(tiny, argument):
    inputs = runner_inputs(tiny("llava"))
    attention = inputs.model.get_decoder().layers[-1].self_attn
    attention.forward = partial(attention.forward, **argument)
    with pytest.raises(StartupError, match=next(iter(argument))):
        choose_runner(inputs, FastPaths(enabled=False), 8, 64)
