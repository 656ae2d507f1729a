"""Checkpoints as people really save them: served as transformers would load them, or refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    SiglipImageProcessor,
    SiglipVisionConfig,
)

from tests.support.builders.parts import TOWER
from tests.support.checkpoints import edit_json
from tests.support.pictures import photo
from tests.support.reference import reference_for
from tests.support.stack import running_stack
from triptych import message
from triptych.errors import StartupError
from triptych.models.checkpoint import Checkpoint
from triptych.workers.backends.sglang.patches.language_model import language_weights
from triptych_gateway.inputs.template import ChatTemplate

HELLO = [message("user", "Hello")]
CAT = [message("user", "What is this?", [photo("chelsea", (200, 90))])]
PATCH_FIELDS = ["patch_size", "vision_feature_select_strategy", "num_additional_image_tokens"]


@pytest.fixture
def copy_of(tiny, tmp_path):
    return lambda family: shutil.copytree(tiny(family), tmp_path / family)


def save_in_shards(model, folder):
    reference_for(model).model.save_pretrained(folder, max_shard_size="200KB")
    return sorted(folder.glob("model-*.safetensors"))


# Weight files


def test_weights_saved_with_their_adapter_attached_are_refused(copy_of):
    file = copy_of("llava") / "model.safetensors"
    weights = load_file(file)
    save_file(
        {name.replace("q_proj", "q_proj.base_layer"): weights[name] for name in weights}, file
    )
    with pytest.raises(StartupError, match="adapter still attached"):
        _ = Checkpoint(str(file.parent)).weight_files


@pytest.mark.parametrize("layout", ["file and stale shards", "shards and a stray", "named file"])
def test_the_weight_files_are_those_that_transformers_loads(tiny, copy_of, tmp_path, layout):
    folder, other = copy_of("llava"), tiny("llava", 1)
    single, stray = folder / "model.safetensors", folder / "other.safetensors"
    if layout == "file and stale shards":
        save_in_shards(other, tmp_path / "shards")
        for file in (tmp_path / "shards").glob("model*"):
            shutil.copy(file, folder)
        expected = [single]
    elif layout == "shards and a stray":
        single.rename(stray)
        expected = save_in_shards(other, folder)
    else:
        expected = [shutil.copy(f"{other}/model.safetensors", stray)]
        edit_json(folder / "config.json", transformers_weights=stray.name)

    checkpoint = Checkpoint(str(folder))
    assert checkpoint.weight_files == expected
    stored = {name: each for file in expected for name, each in load_file(file).items()}
    [head] = [stored[name] for name in stored if "lm_head" in name]
    assert torch.equal(AutoModelForImageTextToText.from_pretrained(folder).lm_head.weight, head)
    [given_to_sglang] = [each for name, each in language_weights(checkpoint) if "lm_head" in name]
    assert given_to_sglang.equal(head)


def test_a_file_that_macos_leaves_changes_nothing(tiny, copy_of):
    folder = copy_of("llava")
    (folder / "._model.safetensors").write_bytes(b"\x00\x05\x16\x07" + bytes(4092))
    copy, original = Checkpoint(str(folder)), Checkpoint(tiny("llava"))
    assert copy.weights_digest == original.weights_digest
    assert copy.whole_weights_digest == original.whole_weights_digest


def test_a_missing_shard_is_named(tiny, copy_of):
    folder = copy_of("llava")
    (folder / "model.safetensors").unlink()
    lost = save_in_shards(tiny("llava"), folder)[1]
    lost.unlink()
    with pytest.raises(StartupError, match=f"{lost.name} is missing"):
        _ = Checkpoint(str(folder)).weight_files


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("other.safetensors", "no .safetensors weights in model.safetensors or"),
        ("model.safetensors.index.json", "cannot read the weight_map"),
        ("shard-00001-model-00001-of-00001.safetensors", "a distributed run"),
    ],
)
def test_weights_under_another_name_are_refused(copy_of, name, cause):
    folder = copy_of("llava")
    (folder / "model.safetensors").rename(folder / name)
    with pytest.raises(StartupError, match=cause):
        _ = Checkpoint(str(folder)).weight_files


# The generation config, and the end of a turn


def test_without_a_generation_config_the_options_in_the_config_apply(copy_of):
    folder = copy_of("llava")
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", repetition_penalty=1.3, num_beams=1, min_length=0)
    theirs = AutoModelForImageTextToText.from_pretrained(folder).generation_config
    checkpoint = Checkpoint(str(folder))
    assert checkpoint.sampling_defaults == {"repetition_penalty": theirs.repetition_penalty}
    assert theirs.repetition_penalty == 1.3
    assert checkpoint.eos_token_ids == {theirs.eos_token_id}


def test_a_damaged_generation_config_is_named(copy_of):
    folder = copy_of("llava")
    (folder / "generation_config.json").write_text('{"eos_token_id": ')
    with pytest.raises(StartupError, match=r"generation_config\.json"):
        Checkpoint(str(folder))


async def test_an_answer_stops_at_an_end_of_turn_that_the_generation_config_lacks(copy_of):
    folder = copy_of("qwen2_5_vl")
    tokenizer = Checkpoint(str(folder)).family.processor.tokenizer
    end = tokenizer.eos_token_id
    edit_json(folder / "generation_config.json", eos_token_id=tokenizer.pad_token_id)
    options = {"temperature": 0, "max_tokens": 6, "logit_bias": {end: 100}}
    async with running_stack(str(folder)) as stack:
        at_prefill = await stack.client.generate(HELLO, **options)
        at_decode = await stack.client.generate(HELLO, min_tokens=3, **options)
        ignored = await stack.client.generate(HELLO, ignore_eos=True, **options)
    assert (at_prefill.token_ids, at_prefill.finish_reason) == ([end], "stop")
    assert (at_decode.token_ids[3:], at_decode.finish_reason) == ([end], "stop")
    assert (ignored.token_ids, ignored.finish_reason) == ([end] * 6, "length")


PARTS = "{% for part in message.content %}{{ part.text }}{% endfor %}"
STRING = "{{ message.content + '' }}"


@pytest.mark.parametrize(
    ("turn", "more"),
    [
        (PARTS + "<end_of_utterance>\n", {"<end_of_utterance>"}),
        (STRING + " <end_of_utterance>", {"<end_of_utterance>"}),
        ("<end_of_utterance>" + PARTS + "\n", set()),
        (PARTS + ". <end_of_utterance>", set()),
        ("{{ raise_exception('no') }}", set()),
    ],
    ids=["parts", "a string", "it opens a turn", "text comes first", "it raises"],
)
def test_the_end_tokens_are_the_configs_the_tokenizers_and_the_templates(copy_of, turn, more):
    folder = copy_of("idefics3")
    (folder / "chat_template.jinja").write_text(
        f"{{% for message in messages %}}{turn}{{% endfor %}}"
    )
    edit_json(folder / "generation_config.json", eos_token_id=[258])
    checkpoint = Checkpoint(str(folder))
    names = checkpoint.family.processor.tokenizer.convert_ids_to_tokens([*checkpoint.eos_token_ids])
    assert set(names) == {"<pad>", "</s>"} | more


# The processor


def test_the_default_of_several_chat_templates_is_used(tiny, copy_of):
    folder = copy_of("llava")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("Use a tool")
    ours, plain = (ChatTemplate(Checkpoint(each), None) for each in (str(folder), tiny("llava")))
    assert ours.token_ids(HELLO) == plain.token_ids(HELLO)


@pytest.mark.parametrize("family", ["llava", "llava_next"])
async def test_a_processor_without_patch_size_is_served_from_the_config(tiny, copy_of, family):
    folder = copy_of(family)
    edit_json(folder / "processor_config.json", without=PATCH_FIELDS)
    async with running_stack(str(folder), topology="epd") as stack:
        answer = await stack.client.generate(CAT, temperature=0, max_tokens=12)
    reference_for(tiny(family)).assert_parity(answer, CAT, 12)


@pytest.mark.parametrize(
    ("family", "field"),
    [
        *((family, field) for family in ("llava", "llava_next") for field in PATCH_FIELDS),
        ("smolvlm", "image_seq_len"),
        ("idefics3", "image_seq_len"),
    ],
)
def test_any_one_count_may_be_missing(tiny, copy_of, family, field):
    folder = copy_of(family)
    edit_json(folder / "processor_config.json", without=[field])
    ours, whole = Checkpoint(str(folder)).family, Checkpoint(tiny(family)).family
    theirs = reference_for(tiny(family)).inputs(CAT)["input_ids"] == ours.images.token_id
    assert ours.images.expand(200, 90, low_detail=False).rows == theirs.sum()
    assert ours.images.expand(200, 90, low_detail=True) == whole.images.expand(
        200, 90, low_detail=True
    )


@pytest.mark.parametrize("strategy", ["default", "full"])
@pytest.mark.parametrize("siglip", [False, True])
def test_the_count_follows_the_tower_and_the_strategy(copy_of, strategy, siglip):
    folder = copy_of("llava")
    edit_json(folder / "processor_config.json", without=PATCH_FIELDS)
    edit_json(folder / "config.json", vision_feature_select_strategy=strategy)
    if siglip:
        tower = SiglipVisionConfig(**TOWER, image_size=28, patch_size=7)
        edit_json(folder / "config.json", vision_config=tower.to_dict())
    checkpoint = Checkpoint(str(folder))
    model = AutoModelForImageTextToText.from_config(checkpoint.config)
    [features] = model.get_image_features(torch.zeros(1, 3, 28, 28)).pooler_output
    assert checkpoint.family.images.expand(200, 90, low_detail=False).rows == len(features)


async def test_an_image_processor_that_does_not_crop_is_served(copy_of):
    folder = copy_of("llava")
    tower = SiglipVisionConfig(**TOWER, image_size=28, patch_size=7, vision_use_head=False)
    edit_json(folder / "config.json", vision_config=tower.to_dict())
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(
        folder
    )
    resizer = SiglipImageProcessor(size={"height": 28, "width": 28})
    edit_json(
        folder / "processor_config.json",
        image_processor=json.loads(resizer.to_json_string()),
        num_additional_image_tokens=0,
    )
    async with running_stack(str(folder), topology="epd") as stack:
        answer = await stack.client.generate(CAT, temperature=0, max_tokens=12)
    reference_for(str(folder)).assert_parity(answer, CAT, 12)


def test_a_count_that_cannot_be_known_is_refused(copy_of):
    folder = copy_of("llava")
    edit_json(folder / "processor_config.json", patch_size=14)
    with pytest.raises(StartupError, match="patch_size 14, but the model has 7"):
        _ = Checkpoint(str(folder)).family.processor
    edit_json(folder / "processor_config.json", without=PATCH_FIELDS)
    edit_json(folder / "config.json", vision_config={"model_type": "dinov2", "patch_size": 7})
    with pytest.raises(StartupError, match=r"dinov2 tower\. Set patch_size"):
        _ = Checkpoint(str(folder)).family.processor
