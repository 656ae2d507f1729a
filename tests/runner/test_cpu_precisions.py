"""`--dtype bfloat16` and `--quantization int8` on a CPU, against transformers in float32."""

import re

import pytest
import torch

from tests.gpu.test_bfloat16 import ERROR_RATIO, strays
from tests.support.checkpoints import FAMILIES, WITH_EXPERTS
from tests.support.stack import running_stack, serve
from triptych.errors import StartupError
from triptych.runner.cpu import quantisation
from triptych_cli.doctor.host import judge_processor


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", "llava_next"])
async def test_bfloat16_has_the_native_paths_and_keeps_its_rule(tiny, family):
    async with running_stack(tiny(family), dtype="bfloat16") as stack:
        ours, transformers_own = await strays(stack)
        assert not any(
            each.fast_paths.problems.popitem()[1] for each in (stack.encoder, stack.decode)
        )
    assert ours < ERROR_RATIO * transformers_own


@pytest.mark.parametrize("family", [each for each in FAMILIES if each not in WITH_EXPERTS])
async def test_int8_strays_about_as_far_as_bfloat16(tiny, family):
    dtype = "bfloat16" if family in ("llava", "qwen3_5") else "float32"
    async with running_stack(
        tiny(family), topology="epd", quantization="int8", dtype=dtype
    ) as stack:
        ours, bfloat16s = await strays(stack)
        assert not any(stack.decode.fast_paths.problems.values())
    assert ours < 3 * bfloat16s


async def test_int8_never_holds_a_layer_in_float32(tiny, monkeypatch):
    seen, quantised = set(), quantisation._quantised
    monkeypatch.setattr(
        quantisation, "_quantised", lambda plain: seen.add(plain.weight.dtype) or quantised(plain)
    )
    async with serve("worker", tiny("smolvlm"), stages="epd", quantization="int8"):
        assert seen == {torch.bfloat16}


async def test_int8_is_part_of_the_models_identity(tiny):
    async with running_stack(tiny("llava"), decode={"quantization": "int8"}) as mixed:
        assert "quantization" in (await mixed.client.status()).problem
        assert mixed.decode.model.fingerprint != mixed.prefill.model.fingerprint


async def test_int8_names_what_it_cannot_take(tiny):
    with pytest.raises(StartupError, match="does not cover a model's experts"):
        async with serve("decode", tiny(WITH_EXPERTS[0]), quantization="int8"):
            pass


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("avx2 avx512_vnni avx512_bf16", "int8 is fastest .* also speeds up images"),
        ("avx2", "lacks VNNI.* bfloat16 only saves memory"),
        ("asimd", "float32 is fastest"),
    ],
)
def test_the_doctor_says_what_is_fastest(flags, said):
    _, advice = judge_processor(set(flags.split()))
    assert re.search(said, advice)
