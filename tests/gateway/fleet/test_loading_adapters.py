"""Adapters that are loaded and unloaded while a fleet serves."""

import asyncio
import shutil
from contextlib import asynccontextmanager

import pytest

from tests.models.test_adapters_by_request import GREEDY, assert_all_at_once
from tests.support.adapters import save_language_adapter
from tests.support.stack import beside, eventually, paused, running_stack
from triptych import Answer, TriptychError, message
from triptych.errors import StartupError

ADMIN = {"authorization": "Bearer admin"}


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return {
        name: save_language_adapter(tiny("qwen2_5_vl"), folder / name, seed=seed)
        for seed, name in enumerate(["v1", "v2"], 20)
    }


@pytest.fixture
def options(saved, tmp_path):
    shutil.copytree(saved["v1"].folder.parent, tmp_path / "allowed")
    return {"allowed_lora_path": tmp_path / "allowed", "api_key": "admin"}


@pytest.fixture
async def front(tiny, options):
    """With its own workers, which remember what was loaded."""
    async with running_stack(tiny("qwen2_5_vl"), **options) as stack:
        yield stack


@asynccontextmanager
async def failing(code, cause):
    with pytest.raises(TriptychError, match=cause) as raised:
        yield
    assert raised.value.code == code


async def test_every_gateway_serves_a_load_and_an_unload_at_once(front, saved, options):
    async with beside(front, **options) as other:
        body = {"lora_name": "acme", "lora_path": str(options["allowed_lora_path"] / "v1")}
        loaded = await front.http.post("/v1/load_lora_adapter", json=body, headers=ADMIN)
        assert loaded.status_code == 200, loaded.text
        await assert_all_at_once(other, {"acme": saved["v1"]})
        async with failing("INVALID_ARGUMENT", "loaded already"):
            await other.client.load_lora_adapter("acme", "v2")
        await other.client.load_lora_adapter("acme", "v2", load_inplace=True)
        await assert_all_at_once(front, {"acme": saved["v2"]})
        async with beside(front, **options) as later:
            await assert_all_at_once(later, {"acme": saved["v2"]})
        await front.http.post("/v1/unload_lora_adapter", json=body, headers=ADMIN)
        async with failing("NOT_FOUND", "not served"):
            await other.client.generate("Hi", model="acme")
    await eventually(lambda: not front.decode.adapters.digests)


async def test_a_running_answer_keeps_the_weights_that_it_began_with(front, saved):
    await front.client.load_lora_adapter("acme", "v1")
    messages = [message("user", "Hi")]
    with paused(front.decode.device.thread):
        stream = front.client.stream(messages, model="acme", **GREEDY)
        responses = [await anext(stream)]
        await front.client.load_lora_adapter("acme", "v2", load_inplace=True)
        await front.client.unload_lora_adapter("acme")
    responses += [each async for each in stream]
    saved["v1"].reference.assert_parity(Answer.join(responses), messages, 12)


async def test_what_is_served_does_not_change_with_its_folder(front, saved, options):
    await front.client.load_lora_adapter("acme", "v1")
    shutil.copytree(saved["v2"].folder, options["allowed_lora_path"] / "v1", dirs_exist_ok=True)
    front.decode.adapters._recent.clear()
    await assert_all_at_once(front, {"acme": saved["v1"]})
    async with beside(front, **options) as later, failing("INVALID_ARGUMENT", "have changed"):
        await later.client.generate("Hi", model="acme")


async def test_loads_at_once_all_count(front, options):
    async with beside(front, **options) as other:
        clients = [front.client, other.client] * 3
        await asyncio.gather(
            *(each.load_lora_adapter(f"n{at}", "v1") for at, each in enumerate(clients))
        )
        assert [len((await each.status()).models) for each in clients[:2]] == [7, 7]


async def test_only_an_admin_loads_and_only_from_the_allowed_folder(
    stack, saved, options, tmp_path
):
    (tmp_path / "keys").write_text('[alice]\nkey = "a"\n')
    (options["allowed_lora_path"] / "link").symlink_to(saved["v1"].folder)
    async with beside(stack, api_keys=tmp_path / "keys", **options) as front:
        for path, key in [
            ("v1", "a"),
            ("link", "admin"),
            ("..", "admin"),
            (saved["v1"].folder, "admin"),
        ]:
            body = {"lora_name": "acme", "lora_path": str(path)}
            reply = await front.http.post(
                "/v1/load_lora_adapter", json=body, headers={"x-api-key": key}
            )
            assert reply.status_code == 403
        async with failing("INVALID_ARGUMENT", "names the base model"):
            await front.client.load_lora_adapter(stack.model, "v1")
        async with failing("NOT_FOUND", "no adapter"):
            await front.client.unload_lora_adapter("acme")
    async with failing("PERMISSION_DENIED", "--allowed-lora-path"):
        await stack.client.load_lora_adapter("acme", str(saved["v1"].folder))
    with pytest.raises(StartupError, match="admin's key"):
        async with beside(stack, allowed_lora_path=tmp_path):
            pass
