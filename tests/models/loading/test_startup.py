"""Revisions, the context's length, and what a service says when it cannot have its model."""

import json
import shutil
from importlib.metadata import version

import pytest
import torch
from huggingface_hub import constants

from tests.models.loading.mock_hub import running_hub
from tests.models.loading.test_adapters import save_adapter
from tests.support.builders.parts import CONTEXT_TOKENS
from tests.support.checkpoints import edit_json
from tests.support.processes import run, triptych_up
from tests.support.reference import reference_for
from tests.support.stack import running_stack
from triptych import Client, TriptychError, message
from triptych import v1 as pb
from triptych.errors import StartupError
from triptych.models import loading
from triptych.models.checkpoint import Checkpoint
from triptych.models.weights import memory
from triptych.runner.hf import ATTENTION
from triptych_cli.doctor.finding import Verdict
from triptych_cli.doctor.stack import judge_commits

HELLO = [message("user", "Hello")]
GREEDY = {"temperature": 0, "max_tokens": 8}
CPU = torch.device("cpu")


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    """It has acme/model, whose branch v2 holds other weights. Child processes use it too."""
    with running_hub() as hub:
        hub.main = hub.publish("acme/model", tiny("llava"))
        hub.v2 = hub.publish("acme/model", tiny("llava", 1), "v2")
        cache = str(tmp_path / "cache")
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", cache)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", cache)
        files = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        yield hub


# Revisions


async def test_every_stage_serves_the_revision(hub, tiny):
    async with running_stack("acme/model", revision="v2") as stack:
        answer = await stack.client.generate(HELLO, **GREEDY)
        workers = (await stack.client.status()).workers
    reference_for(tiny("llava", 1)).assert_parity(answer, HELLO, 8)
    assert list(judge_commits(workers)) == [(Verdict.OK, f"the model is at commit {hub.v2}")]
    other = pb.WorkerStatus(info=pb.WorkerInfo(model=pb.ModelIdentity(commit=hub.main)))
    [(verdict, text)] = judge_commits([*workers, other])
    assert (verdict, "--revision" in text) == (Verdict.WARN, True)


async def test_a_gateway_knows_a_hub_models_weights_without_fetching_them(hub, tiny, tmp_path):
    readme = shutil.copytree(tiny("llava"), tmp_path / "readme")
    (readme / "README.md").write_text("Only this has changed.")
    hub.publish("acme/model", readme, "readme")
    async with running_stack("acme/model", topology="epd") as stack:
        hub.downloads.clear()
        for revision, is_served in {"readme": True, "v2": False}.items():
            options = {"running": {"worker": stack.decode}, "revision": revision}
            async with running_stack("acme/model", topology="epd", **options) as other:
                assert (await other.client.status()).ready == is_served
    assert not any(name.endswith(".safetensors") for name in hub.downloads)


def test_the_weights_come_from_the_commit_that_the_config_came_from(hub, tiny):
    checkpoint = Checkpoint("acme/model")
    assert not any(name.endswith(".safetensors") for name in hub.downloads)
    hub.publish("acme/model", tiny("llava", 1))
    assert checkpoint.whole_weights_digest == Checkpoint(tiny("llava")).whole_weights_digest


def test_an_adapter_brings_the_revision_of_its_base(hub, tiny, tmp_path):
    folder = save_adapter(tiny("llava", 1), tmp_path / "adapter").folder
    edit_json(folder / "adapter_config.json", base_model_name_or_path="acme/model", revision="v2")
    hub.publish("acme/tuned", folder, "new")
    checkpoint = Checkpoint("acme/tuned", "new")
    assert not any(name.endswith(".safetensors") for name in hub.downloads)
    assert checkpoint.weight_files[0].parent.name == hub.v2
    assert checkpoint.whole_weights_digest == Checkpoint(str(folder)).whole_weights_digest


@pytest.mark.exhaustive
def test_up_pins_the_commit_of_an_adapter_from_the_hub(hub, tiny, tmp_path):
    saved = save_adapter(tiny("llava"), tmp_path / "adapter", use_dora=True)
    edit_json(saved.folder / "adapter_config.json", base_model_name_or_path="acme/model")
    commit = hub.publish("acme/tuned", saved.folder, "new")
    with triptych_up(tmp_path, "--model=acme/tuned", "--revision=new", "--topology=e+pd") as up:
        children = up.wait_until_ready().children()
        assert {child.environ()["TRIPTYCH_REVISION"] for child in children} == {commit}
        with Client(up.address) as client:
            saved.reference.assert_parity(client.generate(HELLO, **GREEDY), HELLO, 8)
        doctor = run("doctor", f"--gateway={up.address}", "--model=acme/model", "--revision=v3")
    assert f"the model is at commit {commit}" in doctor.stdout
    assert ("has no revision 'v3'" in doctor.stdout, doctor.returncode) == (True, 1)


# A model that cannot be had


@pytest.mark.parametrize(
    ("name", "revision", "advice"),
    [
        ("acme/gated", None, r"is gated\. Ask for access at http://\S+/acme/gated, .*HF_TOKEN"),
        ("acme/modle", None, r"no such model\. Check its spelling\. If it is private, .*HF_TOKEN"),
        ("acme/model", "v3", r"no revision 'v3'\. Choose a branch"),
        ("acme/model", "0" * 40, "no revision '0000"),
        ("./no/such/folder", None, r"not a folder, nor a hub name .* Check the path"),
        (".", "v2", "--revision is for a model on the hub"),
    ],
)
def test_the_message_says_what_to_do(hub, tiny, name, revision, advice):
    hub.publish("acme/gated", tiny("llava"))
    hub.gated.add("acme/gated")
    with pytest.raises(StartupError, match=advice):
        Checkpoint(name, revision)


def test_without_the_hub_only_a_cached_model_starts(hub, monkeypatch):
    expected = Checkpoint("acme/model").whole_weights_digest
    hub.shutdown()
    hub.server_close()
    assert Checkpoint("acme/model").whole_weights_digest == expected
    with pytest.raises(StartupError, match=rf"the hub at {hub.url} .*Check the network"):
        Checkpoint("acme/model", "v2")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StartupError, match=r"HF_HUB_OFFLINE is set\. Unset it"):
        Checkpoint("acme/model", "v2")


def test_a_command_ends_with_the_message_alone(hub):
    hub.gated.add("acme/model")
    result = run("gateway", "--model=acme/model", "--http-port=0", "--grpc-port=0")
    [line] = result.stderr.splitlines()
    assert (result.returncode, line.startswith("gateway: error: acme/model is gated")) == (1, True)


def test_version():
    assert run("--version").stdout == f"triptych {version('triptych')}\n"


# Memory


def test_only_the_half_that_is_too_large_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny("llava"), tmp_path / "model")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | {"intermediate_size": 2**32})
    checkpoint = Checkpoint(str(folder))
    # Three layers of three matrices of 64 x 2**32 weights, at two bytes each.
    with pytest.raises(StartupError, match=r"language model .* needs 4608\.0 GiB, but cpu has"):
        loading.load_language_model(checkpoint, torch.bfloat16, CPU, ATTENTION)
    assert loading.load_encoder(checkpoint, torch.bfloat16, CPU).dtype == torch.bfloat16


def test_a_containers_limit_counts(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "CGROUP_LIMIT", tmp_path / "memory.max")
    memory.CGROUP_LIMIT.write_text("1000\n")
    with pytest.raises(StartupError, match=r"vision tower .* 0\.0 GiB free\. Free some memory"):
        loading.load_encoder(Checkpoint(tiny("llava")), torch.float32, CPU)


def test_running_out_of_memory_while_loading_says_what_to_do(tiny, monkeypatch):
    def allocate_too_much(*arguments, **options):
        return torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr(loading.PartLoader, "_from_pretrained", allocate_too_much)
    with pytest.raises(StartupError, match=r"cpu ran out of memory for the vision .*--dtype"):
        loading.load_encoder(Checkpoint(tiny("llava")), torch.float32, CPU)


# The context


@pytest.mark.parametrize("role", ["gateway", "prefill", "decode"])
async def test_any_one_service_caps_the_context(tiny, role):
    options = {"temperature": 0, "ignore_eos": True}
    async with running_stack(tiny("llava"), **{role: {"max_model_len": 50}}) as stack:
        answer = await stack.client.generate(HELLO, **options)
        with pytest.raises(TriptychError, match="context of 50") as raised:
            await stack.client.generate(HELLO, max_tokens=50, **options)
    assert raised.value.code == "INVALID_ARGUMENT"
    assert answer.usage.prompt_tokens + len(answer.token_ids) == 50
    assert answer.finish_reason == "length"


def test_a_context_past_the_models_own_is_refused(tiny):
    assert Checkpoint(tiny("llava"), None, CONTEXT_TOKENS).context_tokens == CONTEXT_TOKENS
    with pytest.raises(StartupError, match=f"--max-model-len is 1025, .* only {CONTEXT_TOKENS}"):
        Checkpoint(tiny("llava"), max_model_len=CONTEXT_TOKENS + 1)


def test_only_the_weights_that_are_loaded_are_downloaded(hub, tiny, tmp_path):
    folder = shutil.copytree(tiny("llava"), tmp_path / "doubled")
    shutil.copy(folder / "model.safetensors", folder / "consolidated.safetensors")
    (folder / "model.safetensors").rename(folder / "part-1.safetensors")
    index = {"weight_map": {"any": "part-1.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    hub.publish("acme/doubled", folder)
    assert [file.name for file in Checkpoint("acme/doubled").weight_files] == ["part-1.safetensors"]
    assert "acme/doubled/consolidated.safetensors" not in hub.downloads
