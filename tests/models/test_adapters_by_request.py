"""Adapters beside their base model, in one batch. Each answer is compared with peft's."""

import asyncio
import shutil

import pytest
import torch

from tests.support.adapters import (
    WEIGHTS,
    edit_weights,
    lora_modules,
    save_adapter,
    save_language_adapter,
)
from tests.support.by_hand import ByHand
from tests.support.checkpoints import FAMILIES, case, edit_json
from tests.support.pictures import photo
from tests.support.reference import reference_for
from tests.support.stack import beside, eventually, fleet, paused, refused, running_stack
from triptych import TriptychError, message
from triptych.errors import StartupError

PICTURE = photo("chelsea", (200, 90))
CAT = [message("user", "What is this?", [PICTURE])]
GREEDY = {"temperature": 0, "max_tokens": 12}


async def assert_all_at_once(stack, adapters, messages=CAT):
    """With the base model too. All must differ, or the comparison would prove nothing."""
    references = {name: each.reference for name, each in adapters.items()}
    references[None] = reference_for(stack.model)
    answers = await asyncio.gather(
        *(stack.client.generate(messages, model=name, logprobs=2, **GREEDY) for name in references)
    )
    for reference, answer in zip(references.values(), answers, strict=True):
        reference.assert_parity(answer, messages, 12)
        reference.assert_logprobs(answer, messages, 2)
    assert len({round(each.tokens[0].logprob.logprob, 3) for each in answers}) == len(answers)
    return answers


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    def save(save, **options):
        return save(tiny("qwen2_5_vl"), tmp_path_factory.mktemp("adapter"), **options)

    patterns = {"rank_pattern": {"q_proj": 3}, "alpha_pattern": {"up_proj": 3}}
    return {
        "half": save(save_language_adapter, seed=1, r=5, stored=torch.float16),
        "brain": save(save_language_adapter, seed=2, stored=torch.bfloat16),
        "patterns": save(save_language_adapter, seed=3, use_rslora=True, **patterns),
        "values": save(save_adapter, seed=4, target_modules=["v_proj"], task_type="CAUSAL_LM"),
        "tower": save(save_adapter, seed=5, target_modules=["qkv"]),
        "merger": save(save_adapter, seed=6, target_modules=["q_proj"], modules_to_save=["merger"]),
    }


@pytest.fixture
async def served(stack, adapters):
    async with beside(stack, lora_modules=lora_modules(adapters)) as served:
        yield served


@pytest.mark.parametrize("family", [case(each) for each in FAMILIES if each != "deepseek_ocr2"])
async def test_every_family(tiny, tmp_path, family):
    base = tiny(family)
    language = save_language_adapter(base, tmp_path / "language", seed=1)
    linear = [
        name
        for name, module in reference_for(base).model.named_modules()
        if type(module) is torch.nn.Linear and ("vis" in name or "connector" in name)
    ]
    tower = save_adapter(base, tmp_path / "tower", target_modules=linear)
    adapters = {"language": language, "tower": tower}
    options = {"lora_modules": lora_modules(adapters), "max_batch_tokens": 48}
    async with running_stack(base, topology="epd", **options) as stack:
        await assert_all_at_once(stack, adapters)


async def test_kinds_of_adapter_share_a_batch_and_no_kv(served, adapters):
    steps = served.decode.describe().load.batches
    with paused(served.decode.device.thread):
        asking = asyncio.ensure_future(assert_all_at_once(served, adapters))
        await eventually(lambda: served.decode.describe().load.active_requests == 7)
    answers = await asking
    assert served.decode.describe().load.batches - steps < 36
    assert not any(each.usage.cached_tokens for each in answers)
    assert len({each.system_fingerprint for each in answers}) == 7
    assert all(each.usage.cached_tokens for each in await assert_all_at_once(served, adapters))


@pytest.mark.parametrize("fast_paths", [True, False])
async def test_more_adapters_than_a_worker_holds_take_turns(tiny, adapters, fast_paths):
    options = {"max_loras": 2, "max_cpu_loras": 1, "fast_paths": fast_paths}
    modules = lora_modules(adapters)
    async with running_stack(tiny("qwen2_5_vl"), lora_modules=modules, **options) as stack:
        for _ in range(2):
            await assert_all_at_once(stack, adapters)
            await stack.clear_caches()
        await eventually(lambda: len(stack.decode.adapters.digests) == 1)


async def test_the_tower_runs_once_for_all_that_leave_it_alone(served, adapters):
    async def tower_runs(*names):
        before = served.encoder.describe().load.tiles_encoded
        await assert_all_at_once(served, {name: adapters[name] for name in names})
        return served.encoder.describe().load.tiles_encoded - before

    assert await tower_runs("half", "brain", "patterns", "values") == 1
    assert await tower_runs("tower", "merger") == 2


async def test_an_embedding_file_serves_only_those_with_its_tower(served):
    async def ask(model, image):
        return (await served.client.generate("Hi", images=[image], model=model, **GREEDY)).text

    makers = None, "half", "tower"
    files = {name: await served.client.embed(PICTURE, model=name) for name in makers}
    for model, maker in [("half", None), (None, "half"), ("tower", "tower")]:
        assert await ask(model, files[maker]) == await ask(model, PICTURE)
    for model, maker in [(None, "tower"), ("tower", None), ("merger", "tower")]:
        with pytest.raises(TriptychError, match="other weights"):
            await ask(model, files[maker])


async def test_the_store_keeps_towers_apart(tiny, adapters, tmp_path):
    chosen = {name: adapters[name] for name in ("half", "tower")}
    options = {"topology": "epd", "embedding_store": tmp_path, "lora_modules": lora_modules(chosen)}
    for tower_runs in (2, 0):
        async with running_stack(tiny("qwen2_5_vl"), **options) as stack:
            await assert_all_at_once(stack, chosen)
            assert stack.encoder.describe().load.tiles_encoded == tower_runs
            await eventually(lambda: len(list(tmp_path.glob("*.safetensors"))) == 2)


async def test_a_ticket_does_not_pass_from_one_model_to_another(served):
    await served.client.generate(CAT, model="tower", **GREEDY)  # so that the workers hold it
    [tower] = [each for each in (await served.client.status()).models if each.name == "tower"]
    tower.encoder_digest = tower.digest
    async with ByHand(served, CAT) as walk:
        prefill = await walk.prefill_request()
        decode = await walk.decode_request(prefill)
        for request in (prefill, decode):
            request.prompt.adapter.CopyFrom(tower)
        with refused("INVALID_ARGUMENT", "another adapter"):
            await served.stub("prefill").Prefill(prefill)
        with refused("INVALID_ARGUMENT", "prompt"):
            await walk.decode(decode)


async def test_the_routes_list_and_choose_them(served, adapters):
    listed = (await served.http.get("/v1/models")).json()["data"]
    parents = {each["id"]: each.get("parent") for each in listed}
    assert parents == {served.model: None} | dict.fromkeys(adapters, served.model)
    expected = await served.client.generate("Hi", model="half", **GREEDY)
    body = {"model": "half", "messages": [{"role": "user", "content": "Hi"}]} | GREEDY
    chat = (await served.http.post("/v1/chat/completions", json=body)).json()
    assert (chat["model"], chat["choices"][0]["message"]["content"]) == ("half", expected.text)
    reply = (await served.http.post("/v1/messages", json=body)).json()
    assert reply["content"][0]["text"].strip() == expected.text.strip()
    missing = await served.http.post("/v1/chat/completions", json=body | {"model": "halve"})
    assert (missing.status_code, "'half'" in missing.text) == (404, True)


async def test_a_worker_that_holds_the_adapter_is_preferred(tiny, adapters):
    modules = lora_modules({"half": adapters["half"]})
    async with fleet(tiny("qwen2_5_vl"), [1, 1, 3], lora_modules=modules) as workers:
        await eventually(lambda: any(each.adapters.digests for each in workers.decode))
        holders = []  # the first request may come before the gateway has heard of one
        for at in range(7):
            await workers.client.generate(f"{at}?", model="half", cache_salt=str(at), **GREEDY)
            holders.append(sum(len(each.adapters.digests) for each in workers.decode))
        assert holders[0] == holders[-1] < 3


def with_weights(change):
    return lambda folder: edit_weights(folder, lambda old: dict(map(change, old.items())))


def with_config(**changes):
    return lambda folder: edit_json(folder / "adapter_config.json", **changes)


FAULTS = {
    "it sets use_dora": with_config(use_dora=True),
    "its peft_type is LOHA": with_config(peft_type="LOHA"),
    "has rank 8, but": with_config(r=4),
    "may have changed the base weights": with_config(init_lora_weights="pissa"),
    "damaged or incomplete": lambda folder: (folder / WEIGHTS).write_bytes(b"\x10" * 100),
    "No such file": lambda folder: (folder / WEIGHTS).unlink(),
    "not the base model's": lambda folder: (folder / "chat_template.jinja").write_text("Mine"),
    "fits no layer": with_weights(lambda pair: (pair[0].replace("rs.2", "rs.7"), pair[1])),
    "Was it trained on this model": with_weights(lambda pair: (pair[0], pair[1][:, :8].clone())),
    "not finite": with_weights(lambda pair: (pair[0], pair[1] / 0)),
}


@pytest.mark.parametrize("cause", FAULTS)
async def test_a_bad_adapter_is_refused_by_name_and_hurts_nobody(stack, adapters, tmp_path, cause):
    FAULTS[cause](shutil.copytree(adapters["values"].folder, tmp_path / "bad"))
    async with beside(stack, allowed_lora_path=tmp_path, api_key="admin") as front:
        with pytest.raises(TriptychError, match=f"'broken' cannot be served: .*{cause}") as raised:
            await front.client.load_lora_adapter("broken", "bad")
        assert raised.value.code == "INVALID_ARGUMENT"
        assert len((await front.client.status()).models) == 1
        await assert_all_at_once(front, {})


async def test_a_bad_one_of_lora_modules_is_named(stack, adapters, tmp_path):
    folder = shutil.copytree(adapters["values"].folder, tmp_path / "bad")
    FAULTS["fits no layer"](folder)
    async with beside(stack, lora_modules=[f"broken={folder}"]) as front:
        with pytest.raises(TriptychError, match="'broken' cannot be served"):
            await front.client.generate("Hi", model="broken")
    FAULTS["it sets use_dora"](folder)
    with pytest.raises(StartupError, match="'broken' cannot be served"):
        async with beside(stack, lora_modules=[f"broken={folder}"]):
            pass
