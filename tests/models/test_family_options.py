"""Options of the families' configs and processors: each is either applied or refused at start."""

import json
import shutil

import pytest
import torch

from tests.support.builders.mistral3 import SCALED_FROM
from tests.support.builders.parts import CONTEXT_TOKENS
from tests.support.pictures import photo
from tests.support.reference import reference_for
from tests.support.runners import runner_inputs
from tests.support.stack import running_stack
from triptych import message
from triptych.errors import InvalidRequest, StartupError
from triptych.models.checkpoint import Checkpoint
from triptych.runner.fast_paths import FastPaths
from triptych.runner.selection import choose_runner

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 16,
    "long_factor": [2.0] * 16,
    "original_max_position_embeddings": 512,
}


@pytest.fixture
def edited(tiny, tmp_path):
    """Copies a checkpoint, and changes one part of a file: "config.text_config", for example."""

    def copy(family, part, changes):
        folder = shutil.copytree(tiny(family), tmp_path / family)
        name, _, section = part.partition(".")
        file = folder / f"{name}.json"
        content = json.loads(file.read_text())
        (content[section] if section else content).update(changes)
        file.write_text(json.dumps(content))
        return str(folder)

    return copy


TEXT, IMAGES = "config.text_config", "processor_config.image_processor"
CLIP = {"model_type": "clip_vision_model"}


@pytest.mark.parametrize(
    ("family", "part", "changes", "cause"),
    [
        ("llava", TEXT, {"model_type": "ministral3"}, "language model 'ministral3'"),
        ("llava", "config", {"vision_config": {"model_type": "pixtral"}}, "pixtral vision tower"),
        ("glm_ocr", TEXT, {"sliding_window": 8}, "sliding_window is not supported"),
        ("internvl", "config", {"model_type": "internvl_chat"}, "name ends in -hf"),
        ("internvl", TEXT, {"model_type": "qwen3_moe"}, "only qwen2, qwen3, llama"),
        ("internvl", TEXT, {"rope_parameters": LONGROPE}, "RoPE scaling 'longrope'"),
        ("mistral3", TEXT, {"model_type": "qwen3"}, "only mistral, ministral3"),
        ("mistral3", "config", {"vision_config": CLIP}, "clip_vision_model vision tower"),
        ("mistral3", IMAGES, {"do_center_crop": True}, "do_center_crop"),
        ("mistral3", IMAGES, {"do_resize": False}, "do_resize"),
        ("mistral3", "processor_config", {"processor_class": "LightOnOcrProcessor"}, "LightOnOcr"),
        ("glm_ocr", "processor_config", {"processor_class": "Unknown"}, "processor_class"),
    ],
)
def test_what_is_not_implemented_is_refused_at_start(edited, family, part, changes, cause):
    with pytest.raises(StartupError, match=cause):
        _ = Checkpoint(edited(family, part, changes)).family.processor


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gemma4_moe", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 5}, "no layer has full attention"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 5}, "sliding_attention"),
    ],
)
def test_layers_that_the_pool_cannot_hold_are_refused_at_start(edited, family, changes, cause):
    with pytest.raises(StartupError, match=cause):
        Checkpoint(edited(family, TEXT, changes)).family.cache_layout(16, 4)


@pytest.mark.parametrize("family", ["glm_ocr", "internvl", "mistral3"])
def test_a_language_model_that_is_not_causal_is_refused_at_start(edited, family):
    inputs = runner_inputs(edited(family, TEXT, {"is_causal": False}))
    with pytest.raises(StartupError, match="is_causal"):
        choose_runner(inputs, FastPaths(enabled=False), 8, 512)


def test_a_grid_is_not_resized_if_the_processor_says_so(edited):
    family = Checkpoint(edited("paddleocr_vl", "preprocessor_config", {"do_resize": False})).family
    [grid] = family.images.preprocess([photo(size=(28, 56))], low_detail=False)[
        "image_grid_thw"
    ].tolist()
    assert family.images.expand(28, 56, low_detail=False).stored_grid == tuple(grid) == (1, 4, 2)
    with pytest.raises(InvalidRequest, match="a multiple of 28"):
        family.images.expand(30, 56, low_detail=False)


@pytest.mark.parametrize(
    ("size", "low_detail", "grid"),
    [
        ((6000, 4000), False, (1, 128, 192)),
        ((1700, 2200), False, (1, 158, 122)),
        ((100, 100), False, (1, 8, 8)),
        ((3000, 3000), True, (1, 36, 36)),
    ],
)
def test_glm_ocrs_published_bounds_count_two_frames(edited, size, low_detail, grid):
    bounds = {"size": {"shortest_edge": 12544, "longest_edge": 9633792}}
    family = Checkpoint(edited("glm_ocr", IMAGES, bounds)).family
    assert family.images.expand(*size, low_detail).stored_grid == grid


async def test_queries_are_scaled_at_late_positions(tiny, edited):
    messages = [message("user", "Count. " * 8)]
    async with running_stack(tiny("mistral3")) as stack:
        answer = await stack.client.generate(messages, temperature=0, max_tokens=64)
    assert answer.usage.prompt_tokens < SCALED_FROM
    reference_for(tiny("mistral3")).assert_parity(answer, messages, 64)
    rope = Checkpoint(tiny("mistral3")).config.text_config.rope_parameters
    unscaled = edited("mistral3", TEXT, {"rope_parameters": rope | {"llama_4_scaling_beta": 0}})
    with pytest.raises(AssertionError, match="differs"):
        reference_for(unscaled).assert_parity(answer, messages, 64)


def test_dynamic_rope_is_the_stock_one_within_the_context_and_never_changes(tiny):
    inputs = runner_inputs(tiny("internvl_qwen2"), device=torch.device("cpu"))
    choose_runner(inputs, FastPaths(enabled=False), 8, 512)
    ours = inputs.model.get_decoder().rotary_emb
    stock = reference_for(tiny("internvl_qwen2")).model.get_decoder().rotary_emb
    like, positions = torch.zeros(1), torch.arange(2 * CONTEXT_TOKENS)[None]
    expected = stock(like, positions[:, :CONTEXT_TOKENS])
    found = [each[:, :CONTEXT_TOKENS] for each in ours(like, positions)]
    torch.testing.assert_close(found, list(expected), rtol=0, atol=0)
