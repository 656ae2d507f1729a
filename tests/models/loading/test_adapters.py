"""PEFT adapters, merged at load. The reference is peft's own model, with the adapter unmerged."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoProcessor

from tests.support.adapters import WEIGHTS, edit_weights, save_adapter
from tests.support.checkpoints import FAMILIES, edit_json
from tests.support.pictures import photo
from tests.support.reference import reference_for
from tests.support.stack import eventually, running_stack
from triptych import TriptychError, message
from triptych.errors import StartupError
from triptych.models.checkpoint import Checkpoint
from triptych.models.loading import load_encoder, load_language_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about tied weights

PICTURE = photo("chelsea", (200, 90))
CAT = [message("user", "What is this?", [PICTURE])]
GREEDY = {"temperature": 0, "max_tokens": 12}
CPU = torch.device("cpu")


def load_halves(folder):
    checkpoint = Checkpoint(str(folder))
    vision = load_encoder(checkpoint, torch.float32, CPU)
    return vision, load_language_model(checkpoint, torch.float32, CPU, "sdpa")


@torch.inference_mode()
def assert_same_logits(folder, reference, base):
    vision, language = load_halves(folder)
    assert not any(each.is_meta for half in (vision, language) for each in half.parameters())
    assert not hasattr(vision, "lm_head")
    for name, module in vision.model.named_children():
        assert not hasattr(language.model, name)
        setattr(language.model, name, module)
    inputs = reference.inputs(CAT)
    expected = reference.model(**inputs).logits
    torch.testing.assert_close(language(**inputs).logits, expected, atol=2e-3, rtol=0)
    assert (reference_for(base).model(**inputs).logits - expected).abs().max() > 0.05


@pytest.fixture
def lora(tiny, tmp_path):
    return save_adapter(tiny("qwen2_5_vl"), tmp_path / "adapter")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_lora_on_every_linear_layer(tiny, tmp_path, family):
    saved = save_adapter(tiny(family), tmp_path)
    if family == "deepseek_ocr2":  # peft renames its layers a second time as it loads them
        with pytest.raises(StartupError, match="fit no layer"):
            assert_same_logits(tmp_path, saved.reference, tiny(family))
    else:
        assert_same_logits(tmp_path, saved.reference, tiny(family))


BOTH_ENDS = ["embed_tokens", "lm_head"]
KINDS = {
    "the tower alone": {"target_modules": ["qkv"]},
    "the projector alone": {"target_modules": r".*merger\.linear_fc\d"},
    "the patch convolution": {"target_modules": ["patch_embed.proj"]},
    "the language model alone": {"target_modules": ["q_proj"], "task_type": "CAUSAL_LM"},
    "tied embeddings": {"target_modules": ["embed_tokens"]},
    "a tied head": {"target_modules": ["lm_head"]},
    "both tied ends": {"target_modules": BOTH_ENDS},
    "both ends kept tied": {"target_modules": BOTH_ENDS, "ensure_weight_tying": True},
    "saved modules": {"target_modules": ["q_proj"], "modules_to_save": ["merger", "q_norm"]},
    "saved embeddings": {"modules_to_save": ["embed_tokens"]},
    "a saved head": {"modules_to_save": ["lm_head"]},
    "saved ends kept tied": {"modules_to_save": BOTH_ENDS, "ensure_weight_tying": True},
    "trained tokens": {"trainable_token_indices": [*range(60, 90)]},
    "biases": {"bias": "all"},
    "DoRA": {"use_dora": True},
    "rsLoRA": {"use_rslora": True, "rank_pattern": {"qkv": 2}, "alpha_pattern": {"up_proj": 3}},
    "LoHa": {"kind": peft.LoHaConfig},
    "LoKr": {"kind": peft.LoKrConfig},
    "IA3": {
        "kind": peft.IA3Config,
        "target_modules": ["qkv", "down_proj"],
        "feedforward_modules": ["down_proj"],
    },
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_adapter(tiny, tmp_path, kind):
    base = tiny("qwen3_vl")  # whose head is tied to its embeddings
    assert_same_logits(tmp_path, save_adapter(base, tmp_path, **KINDS[kind]).reference, base)


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe"])
def test_a_lora_on_the_experts(tiny, tmp_path, family):
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    saved = save_adapter(tiny(family), tmp_path, target_modules=[], target_parameters=experts)
    assert_same_logits(tmp_path, saved.reference, tiny(family))


OLDER_NAMES = {
    "qwen2_5_vl": {"model.language_model.": "model.", "model.visual.": "visual."},
    "llava": {
        "model.language_model.": "language_model.model.",
        "lm_head": "language_model.lm_head",
        "model.vision_tower.": "vision_tower.vision_model.",
        "model.multi_modal_projector": "multi_modal_projector",
    },
}


@pytest.mark.parametrize("family", OLDER_NAMES)
def test_the_names_of_an_older_transformers(tiny, tmp_path, family):
    def older(text):
        for new, old in OLDER_NAMES[family].items():
            text = text.replace(new, old)
        return text

    pattern = {"^model.language_model.layers.1.mlp.up_proj": 40}
    options = {"alpha_pattern": pattern, "modules_to_save": ["lm_head"], "use_dora": True}
    saved = save_adapter(tiny(family), tmp_path, **options)
    edit_weights(tmp_path, lambda weights: {older(key): weights[key] for key in weights})
    config = tmp_path / "adapter_config.json"
    config.write_text(older(config.read_text()))
    assert_same_logits(tmp_path, saved.reference, tiny(family))


@pytest.mark.parametrize(("beside", "topology"), [(False, "e+p+d"), (True, "epd")])
async def test_an_adapter_is_served(tiny, lora, beside, topology):
    if beside:
        shutil.copytree(tiny("qwen2_5_vl"), lora.folder, dirs_exist_ok=True)
        edit_json(lora.folder / "adapter_config.json", base_model_name_or_path="/moved/a/way")
    else:  # as some trainers leave it
        shutil.copy(Path(tiny("qwen2_5_vl"), "config.json"), lora.folder)
    async with running_stack(str(lora.folder), topology=topology) as stack:
        answer = await stack.client.generate(CAT, logprobs=2, **GREEDY)
    lora.reference.assert_parity(answer, CAT, 12)
    lora.reference.assert_logprobs(answer, CAT, 2)


# The adapter's own processor


def test_the_adapters_own_files_win_one_by_one(tiny, lora):
    def processor():
        return Checkpoint(str(lora.folder)).family.processor

    base = AutoProcessor.from_pretrained(tiny("qwen2_5_vl"))
    base.tokenizer.eos_token = "<pad>"
    base.tokenizer.save_pretrained(lora.folder)
    assert (processor().tokenizer.eos_token, processor().chat_template) == (
        "<pad>",
        base.chat_template,
    )
    base.image_processor.image_mean = (0.1, 0.2, 0.3)
    base.image_processor.save_pretrained(lora.folder)
    assert tuple(processor().image_processor.image_mean) == (0.1, 0.2, 0.3)
    (lora.folder / "chat_template.json").write_text(json.dumps({"chat_template": "Mine"}))
    assert processor().chat_template == "Mine"


# Identity


def identity(folder):
    checkpoint = Checkpoint(str(folder))
    return checkpoint.config_digest, checkpoint.weights_digest, checkpoint.whole_weights_digest


def test_the_config_and_every_byte_are_in_the_identity(tiny, lora, tmp_path):
    first = identity(lora.folder)
    assert identity(shutil.copytree(lora.folder, tmp_path / "copy")) == first
    content = bytearray((lora.folder / WEIGHTS).read_bytes())
    content[-1] ^= 1
    (lora.folder / WEIGHTS).write_bytes(content)
    flipped = identity(lora.folder)
    edit_json(lora.folder / "adapter_config.json", lora_alpha=9)
    everyone = [identity(tiny("qwen2_5_vl")), first, flipped, identity(lora.folder)]
    assert [len(set(digests)) for digests in zip(*everyone, strict=True)] == [3, 4, 4]


async def test_the_base_models_embeddings_are_never_used(tiny, lora, tmp_path):
    options = {"topology": "epd", "embedding_store": tmp_path / "store"}
    async with running_stack(tiny("qwen2_5_vl"), **options) as base:
        await base.client.generate(CAT, **GREEDY)
        file = await base.client.embed(PICTURE)
        await eventually(lambda: any(options["embedding_store"].glob("*.safetensors")))
    async with running_stack(str(lora.folder), **options) as tuned:
        lora.reference.assert_parity(await tuned.client.generate(CAT, **GREEDY), CAT, 12)
        assert tuned.encoder.describe().load.tiles_encoded == 1
        assert tuned.encoder.model.fingerprint != base.encoder.model.fingerprint
        with pytest.raises(TriptychError, match="other weights"):
            await tuned.client.generate("Hi", images=[file], **GREEDY)


# Refusals


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "its peft_type is PREFIX_TUNING"),
        ({"alora_invocation_tokens": [5]}, "it sets alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "it sets layer_replication"),
        ({"init_lora_weights": "pissa_niter_4"}, "may have changed the base weights"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/moved/a/way"}, "base_model_name_or_path in .* not a folder"),
        ({"use_next_years_lora": True}, "use_next_years_lora, which the installed peft does not"),
        ({"target_modules": ["q_proj"]}, "of its weights fit no layer"),
        ({"modules_to_save": ["lm_head"]}, "lacks the weight .*lm_head"),
        ({"r": 4}, "size mismatch"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(lora, change, cause):
    edit_json(lora.folder / "adapter_config.json", **change)
    with pytest.raises(StartupError, match=cause):
        load_halves(lora.folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda key: key.replace("blocks.2.attn.qkv", "blocks.7.attn.qkv"), "fit no layer"),
        (lambda key: key.replace("layers.2.mlp.up_proj", "layers.7.mlp.up_proj"), "fit no layer"),
        (lambda key: key.removeprefix("base_model.model."), "not named as peft names them"),
        (lambda key: "" if "layers.2.mlp.up_proj.lora_B" in key else key, "lacks 1 weights"),
    ],
    ids=["in the tower", "in the language model", "no prefix", "one is lost"],
)
def test_every_worker_refuses_a_weight_that_is_out_of_place(lora, change, cause):
    edit_weights(lora.folder, lambda old: {change(key): old[key] for key in old if change(key)})
    checkpoint = Checkpoint(str(lora.folder))
    with pytest.raises(StartupError, match=cause):
        load_encoder(checkpoint, torch.float32, CPU)
    with pytest.raises(StartupError, match=cause):
        load_language_model(checkpoint, torch.float32, CPU, "sdpa")


def test_an_adapter_without_safetensors_is_refused(lora):
    (lora.folder / WEIGHTS).rename(lora.folder / "adapter_model.bin")
    with pytest.raises(StartupError, match=f"no {WEIGHTS}"):
        identity(lora.folder)


def test_an_adapter_of_an_adapter_is_refused(lora, tmp_path):
    second = shutil.copytree(lora.folder, tmp_path / "second")
    edit_json(second / "adapter_config.json", base_model_name_or_path=str(lora.folder))
    with pytest.raises(StartupError, match="has an adapter of its own"):
        Checkpoint(str(second))
