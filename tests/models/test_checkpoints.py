"""Checkpoints, half models, and prompts against each family's own processor."""

import json
import shutil
from contextlib import suppress
from functools import cache

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import FAMILIES
from tests.support.items import measured_item
from tests.support.pictures import photo, upright_size
from tests.support.reference import reference_for
from triptych import message
from triptych.errors import InvalidRequest, StartupError
from triptych.models.checkpoint import Checkpoint
from triptych.models.loading import load_encoder, load_language_model
from triptych.runner.hf import ATTENTION
from triptych.settings import Limits
from triptych_gateway.inputs.prompt import PromptBuilder

CPU = torch.device("cpu")
builder_for = cache(PromptBuilder)
# Multiples of the tiny checkpoints' patch and tile sizes, and a pixel either side.
EDGES = [step * times + by for step in (28, 32) for times in range(1, 22) for by in (-1, 0, 1)]
SIDES = st.integers(4, 700) | st.sampled_from(EDGES)


def prompt_ids(checkpoint, messages):
    builder = builder_for(checkpoint)
    files = [part.image.data for each in messages for part in each.parts if part.HasField("image")]
    sizes = [upright_size(file, Limits()) for file in files]
    images = [
        measured_item(index, checkpoint.family.images.expand(*size, low_detail=False))
        for index, size in enumerate(sizes)
    ]
    return list(builder.build(messages, images).token_ids)


@pytest.mark.parametrize("family", FAMILIES)
def test_prompts_equal_the_processors(tiny, family):
    checkpoint, reference = Checkpoint(tiny(family)), reference_for(tiny(family))

    @settings(max_examples=60, deadline=None, derandomize=True)
    @given(SIDES, SIDES)
    @example(161, 184)
    @example(96, 32)
    @example(96, 33)
    def check(width, height):
        messages = [message("user", "Hi", [Image.new("RGB", (width, height))])]
        expected = []
        with suppress(ValueError):
            expected = reference.inputs(messages)["input_ids"][0].tolist()
        if checkpoint.family.images.token_id in expected:
            assert prompt_ids(checkpoint, messages) == expected
        else:  # transformers fails on so thin an image, or drops it
            with pytest.raises(InvalidRequest, match="shrink to nothing"):
                prompt_ids(checkpoint, messages)

    check()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("images", [0, 1])
def test_typed_control_tokens_stay_text(tiny, family, images):
    checkpoint = Checkpoint(tiny(family))
    processor = checkpoint.family.processor
    typed = f"{processor.image_token} and </s>"
    plain, loaded = (
        prompt_ids(checkpoint, [message("user", text, [photo()] * images)]) for text in ("", typed)
    )
    assert len(loaded) == len(plain) + len(typed)  # one token for each byte
    assert typed in processor.tokenizer.decode(loaded, skip_special_tokens=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_halves_share_nothing_and_make_up_the_model(tiny, family):
    checkpoint = Checkpoint(tiny(family))
    vision = load_encoder(checkpoint, torch.float32, CPU).state_dict()
    language = load_language_model(checkpoint, torch.float32, CPU, ATTENTION).state_dict()
    whole = reference_for(tiny(family)).model.state_dict()
    for name in vision.keys() & language.keys():
        assert name in ("model.image_newline", "model.view_separator")
        del language[name]
    assert all("lm_head" in name or "language" in name or "text" in name for name in language)
    torch.testing.assert_close({**vision, **language}, dict(whole), rtol=0, atol=0)


@pytest.fixture
def copied(tiny, tmp_path):
    return shutil.copytree(tiny("llava"), tmp_path / "model")


def test_missing_weights_are_an_error(copied):
    weights = load_file(copied / "model.safetensors")
    del weights[next(name for name in weights if "lm_head" in name)]
    save_file(weights, copied / "model.safetensors")
    with pytest.raises(StartupError, match=r"lacks 1 weights, such as lm_head\.weight"):
        load_language_model(Checkpoint(str(copied)), torch.float32, CPU, ATTENTION)


@pytest.mark.parametrize("content", [b"version https://git-lfs", b""])
def test_damaged_weights_are_an_error(copied, content):
    (copied / "model.safetensors").write_bytes(content)
    with pytest.raises(StartupError, match=r"model\.safetensors"):
        _ = Checkpoint(str(copied)).weights_digest


DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config", {"model_type": "gemma3"}, "SmolVLM/Idefics3, LLaVA-1.5, LLaVA-NeXT, Qwen2.5-VL"),
        ("config", {"text_config": {"model_type": "gemma2"}}, "language model 'gemma2'"),
        ("config", {"text_config": {"rope_parameters": DYNAMIC_ROPE}}, "RoPE scaling"),
        ("config", {"text_config": {"quantization_config": {"bits": 4}}}, "quantised"),
        ("generation_config", {"no_repeat_ngram_size": 3}, "no_repeat_ngram_size"),
        ("generation_config", {"num_beams": 4}, "num_beams"),
        ("generation_config", {"forced_bos_token_id": 0}, "forced_bos_token_id"),
        ("generation_config", {"do_sample": True, "typical_p": 0.5}, "typical_p"),
    ],
)
def test_what_would_answer_wrongly_is_refused_at_start(copied, file, change, cause):
    path = copied / f"{file}.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(StartupError, match=cause):
        Checkpoint(str(copied))


def test_identity_follows_content_not_path(tiny, copied):
    original, copy = Checkpoint(tiny("llava")), Checkpoint(str(copied))
    retrained = Checkpoint(tiny("llava", 1))
    assert original.config_digest == copy.config_digest == retrained.config_digest
    assert original.weights_digest == copy.weights_digest != retrained.weights_digest
