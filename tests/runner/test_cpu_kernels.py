"""The C kernels, and what a worker does when a fast path fails its check."""

import platform
from dataclasses import replace

import pytest
import torch
from torch import nn
from transformers.activations import GELUTanh

from tests.support.pictures import photo
from tests.support.reference import reference_for
from tests.support.runners import (
    MIXED,
    assert_matches_stock,
    one_by_one_and_drafted,
    results,
    runner_inputs,
    steps,
)
from tests.support.stack import running_stack
from triptych import message
from triptych.models.weights.lora import LoraAdapter, LowRankUpdate
from triptych.runner.cpu import compiler, weights
from triptych.runner.cpu.compiler import load_library
from triptych.runner.cpu.layers import NativeGelu, NativeLinear
from triptych.runner.cpu.runner import NativeRunner
from triptych.runner.cpu.tower_attention import NativeAttention
from triptych.runner.cpu.weights import Int8Weights, PanelFormat, pack_linear
from triptych.runner.fast_paths import check_close, relative_errors
from triptych.runner.hf import HfRunner
from triptych_cli.doctor.finding import Verdict
from triptych_cli.doctor.stack import judge_worker

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are x86's")
NARROWER = "-mno-avx512f", "-mno-avx"


def packed(weight, bias, flags=""):
    library = load_library("tower", flags)
    return NativeLinear(library, pack_linear(library, weight, bias))


@pytest.fixture
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("threads", [1, 3], indirect=True)
def test_a_sequence_gets_the_same_bits_in_any_company(tiny, threads):
    inputs = runner_inputs(tiny("qwen3_vl"))
    runner = NativeRunner(inputs)
    alone, _ = results(runner, inputs, steps(inputs, MIXED[:1]))
    batches = steps(inputs, MIXED)
    together, _ = results(runner, inputs, batches)
    firsts = [each[0] for each in together.split([len(b.logit_indices) for b in batches])]
    assert torch.equal(torch.stack(firsts), alone)
    assert_matches_stock(NativeRunner, inputs)


@pytest.mark.parametrize("threads", [1, 3], indirect=True)
@pytest.mark.parametrize("family", ["qwen3_vl", "llava_next"])  # the second has a window
@torch.inference_mode()
def test_a_drafted_token_gets_the_bits_that_it_would_alone(tiny, family, threads):
    inputs = runner_inputs(tiny(family))
    runner = NativeRunner(inputs)
    alone, drafted = one_by_one_and_drafted(runner, inputs)
    assert torch.equal(alone, drafted)


@on_x86
@pytest.mark.parametrize("family", ["qwen2_5_vl", "llava_next"])
def test_the_portable_code_for_other_processors(tiny, family):
    assert_matches_stock(
        lambda inputs: NativeRunner(inputs, "-mno-avx"), runner_inputs(tiny(family))
    )


@pytest.mark.parametrize("flags", ["", *(pytest.param(each, marks=on_x86) for each in NARROWER)])
@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16])
@torch.inference_mode()
def test_an_adapter_gives_what_its_merged_weights_do(tiny, stored, flags):
    torch.manual_seed(0)
    inputs, adapter = runner_inputs(tiny("llava")), LoraAdapter("", "")
    for mlp in (layer.mlp for layer in inputs.model.get_decoder().layers):
        mlp.gate_proj, mlp.up_proj = (nn.Linear(mlp.hidden_size, 37) for _ in range(2))
        mlp.down_proj = nn.Linear(37, mlp.hidden_size)  # which no vector's width divides
    runner, batches = NativeRunner(inputs, flags), steps(inputs, MIXED)
    layers = [each for each in inputs.model.named_modules() if each[0].endswith("_proj")]
    for rank, (name, layer) in enumerate(layers, 1):
        a, b = (0.1 * torch.randn(rank, size).to(stored) for size in layer.weight.T.shape)
        adapter.language[name] = LowRankUpdate(torch.cat((a, b), 1), layer.in_features, 0.5)
        layer.weight += 0.5 * b.float().T @ a.float()
    adapted = [replace(each, adapters={adapter: [*range(len(each.token_ids))]}) for each in batches]
    expected, _ = results(HfRunner(inputs), inputs, batches)
    check_close("logits", results(runner, inputs, adapted)[0], expected)
    assert relative_errors(results(runner, inputs, batches)[0], expected).min() > 0.01


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("weight", ["self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj"])
def test_a_value_that_is_not_finite_reaches_the_logits(tiny, weight, poison):
    inputs = runner_inputs(tiny("llava"))
    inputs.model.get_decoder().layers[1].get_submodule(weight).weight[3, 3] = poison
    logits, _ = results(NativeRunner(inputs), inputs, steps(inputs, MIXED))
    assert not logits.sum(dim=1).isfinite().any()


@pytest.mark.parametrize("threads", [2], indirect=True)
@pytest.mark.parametrize("rows", [0, 1, 7, 97, 300])
@pytest.mark.parametrize(("dtype", "is_half"), [(torch.bfloat16, True), (torch.float32, False)])
def test_a_linear_layer_keeps_16_bits_only_if_it_loses_nothing(rows, dtype, is_half, threads):
    torch.manual_seed(0)
    plain = nn.Linear(45, 37).to(dtype).float().requires_grad_(False)
    layer, inputs = packed(plain.weight, plain.bias), torch.randn(45, rows, 2).transpose(0, 2)
    assert layer.packed.format == (PanelFormat.FLOAT16 if is_half else PanelFormat.FLOAT32)
    torch.testing.assert_close(layer(inputs), plain(inputs), rtol=0, atol=2e-6)


@pytest.mark.parametrize("rows", [1, 7, 97])
def test_pairs_of_bfloat16_round_only_the_inputs(monkeypatch, rows):
    """On a processor that cannot multiply them, this runs the instruction's portable form."""
    monkeypatch.setattr(weights, "multiplies_bfloat16", lambda library: True)
    weight, inputs = torch.randn(37, 45).bfloat16(), torch.randn(rows, 45)
    layer = packed(weight, None)
    assert layer.packed.format == PanelFormat.BFLOAT16
    torch.testing.assert_close(layer(inputs), inputs.bfloat16().float() @ weight.float().T)


@on_x86
@pytest.mark.parametrize("processor", ["sapphirerapids", "alderlake"])
def test_it_builds_for_instructions_that_this_processor_may_lack(processor):
    assert load_library("tower", f"-march={processor}").apply_linear


@on_x86
@pytest.mark.parametrize("flags", ["", "-mno-avx512vnni -mno-avxvnni", *NARROWER])
def test_int8_is_close_on_any_processor_even_beside_an_outlier(flags):
    torch.manual_seed(0)
    weight, inputs = torch.randn(37, 150), torch.randn(97, 150)
    inputs[:, 3], weight[:, 3] = 100, 0  # rounding to its scale would leave little of the rest
    layer = packed(Int8Weights.of(weight), None, flags)
    found, expected = layer(inputs), inputs @ weight.T
    assert (found - expected).norm() < 0.07 * expected.norm()
    inputs[:, 3] = 0
    assert (layer(inputs) - expected).norm() < 0.01 * expected.norm()
    assert torch.equal(layer(inputs[:1]), layer(inputs)[:1])
    assert all(map(torch.equal, Int8Weights.unpacked(layer.packed)[:2], Int8Weights.of(weight)[:2]))
    inputs[0, 149], inputs[1, 0] = torch.nan, torch.inf
    assert layer(inputs).isfinite().any(dim=1).tolist() == [False, False, *[True] * 95]


@pytest.mark.parametrize("threads", [3], indirect=True)
@pytest.mark.parametrize("flags", ["", pytest.param("-mno-avx", marks=on_x86)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.04)])
@pytest.mark.parametrize(
    ("lengths", "size"), [([1], 8), ([61, 61], 72), ([200], 64), ([65, 1, 129, 4], 7)]
)
def test_a_towers_attention(lengths, size, dtype, tolerance, flags, threads):
    torch.manual_seed(0)
    inputs = torch.randn(3, sum(lengths), 3, size)
    expected = [
        nn.functional.scaled_dot_product_attention(*each.transpose(1, 2), scale=0.3)
        for each in inputs.split(lengths, dim=1)
    ]
    attention = NativeAttention(load_library("tower", flags), dtype)
    boundaries = torch.tensor([0, *lengths]).cumsum(0)
    found = attention(*inputs, boundaries, 0.3)
    torch.testing.assert_close(
        found, torch.cat(expected, 1).transpose(0, 1), atol=tolerance, rtol=0
    )

    with pytest.raises(RuntimeError, match="segments of"):  # C would read past their end
        attention(*inputs, 2 * boundaries, 0.3)

    inputs[1, -1, 0, -1] = torch.nan  # it must reach its own segment, and no other
    found = attention(*inputs, boundaries, 0.3).isnan().any(2).any(1)
    assert torch.equal(found, torch.arange(sum(lengths)) >= boundaries[-2])


def test_gelu_over_its_whole_range():
    inputs = torch.cat((torch.linspace(-40, 40, 10_001), torch.tensor([-1e9, 1e9, torch.nan])))
    found = NativeGelu(load_library("tower"))(inputs)
    torch.testing.assert_close(found, GELUTanh()(inputs), rtol=1e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("fault", ["a home that is a file", "a damaged library"])
def test_it_is_built_even_if_the_cache_is_of_no_use(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(compiler, "CACHE", tmp_path / "first")
    load_library.__wrapped__("tower")
    monkeypatch.setattr(compiler, "CACHE", second := tmp_path / "second")
    if fault == "a damaged library":
        second.mkdir()
        (second / next(tmp_path.glob("first/*.so")).name).touch()
    else:
        second.touch()
    assert load_library.__wrapped__("tower").apply_gelu


def no_compiler(patch):
    patch.setenv("CC", "no-such-compiler")
    for user in ("cpu.runner", "cpu.tower"):
        patch.setattr(f"triptych.runner.{user}.load_library", load_library.__wrapped__)


def wrong_results(patch):
    step, layer = NativeRunner.__call__, NativeLinear.forward
    patch.setattr(NativeRunner, "__call__", lambda *arguments: step(*arguments) * 1.01)
    patch.setattr(NativeLinear, "forward", lambda *arguments: layer(*arguments) * 1.01)


def wrong_keys(patch):
    def swapping(runner, batch, right=NativeRunner.__call__):
        logits = right(runner, batch)
        if batch.query_lengths == [1]:  # the last step, so that no logit shows it
            cache = runner._model.values["cache"]
            cache[:8] = cache[:8].flip(3)
        return logits

    patch.setattr(NativeRunner, "__call__", swapping)


@pytest.mark.parametrize(
    ("harm", "options", "tower_problem", "step_problem"),
    [
        (None, {}, None, None),
        (None, {"fast_paths": False}, "--no-fast-paths", "--no-fast-paths"),
        (no_compiler, {}, "needs a C compiler", "no-such-compiler was not found"),
        (wrong_results, {}, "outputs differ", "logits differ from the plain path's by 1.00%"),
        (wrong_keys, {}, None, "keys and values differ"),
    ],
)
async def test_a_worker_says_which_path_it_uses_and_is_right_on_either(
    tiny, monkeypatch, caplog, harm, options, tower_problem, step_problem
):
    if harm:
        harm(monkeypatch)
    messages = [message("user", "What is this?", [photo("chelsea")])]
    async with running_stack(tiny("smolvlm"), **options) as stack:
        answer = await stack.client.generate(messages, temperature=0, max_tokens=16)
        shown = (await stack.http.get("/status")).json()["workers"]
        workers = (await stack.client.status()).workers
    reference_for(stack.model).assert_parity(answer, messages, 16)
    expected = [("native vision layers", tower_problem), *2 * [("native step", step_problem)]]
    for entry, worker, (name, problem) in zip(shown, workers, expected, strict=True):
        path, (verdict, finding) = entry["fast_paths"][name], list(judge_worker(worker))[-1]
        assert path["in_use"] == (verdict is Verdict.OK) == (problem is None)
        assert name in finding
        if problem:
            assert problem in path["problem"]
            assert problem in finding
            assert problem in caplog.text or not harm
