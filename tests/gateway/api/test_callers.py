"""The callers of --api-keys: their models, their limits, and what each can learn of another."""

import asyncio
import logging
from contextlib import AsyncExitStack

import pytest

from tests.models.test_adapters_by_request import CAT, GREEDY
from tests.support.adapters import save_language_adapter
from tests.support.stack import beside, eventually, paused
from triptych import AsyncClient, TriptychError
from triptych.errors import StartupError

KEYS = """
[alice]
key = "key-of-alice"

[bob]
key = "key-of-bob"
models = ["bobs"]
max_running = 2

[carol]
key = "key-of-carol"
tokens_per_minute = 60

[root]
key = "key-of-root"
admin = true
"""
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}


def key_of(name):
    return {"authorization": f"Bearer key-of-{name}"}


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return save_language_adapter(tiny("qwen2_5_vl"), tmp_path_factory.mktemp("bobs"), seed=30)


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "keys.toml").write_text(KEYS)
    return tmp_path / "keys.toml"


@pytest.fixture
async def front(stack, keys, adapter):
    modules = [f"bobs={adapter.folder}"]
    async with AsyncExitStack() as held:
        front = beside(stack, api_keys=keys, api_key="own", lora_modules=modules)
        front = await held.enter_async_context(front)
        for name in ("alice", "bob", "carol", "root"):
            client = AsyncClient(front.gateway.server.address, api_key=f"key-of-{name}")
            setattr(front, name, await held.enter_async_context(client))
        yield front


async def chat(front, name, **more):
    return await front.http.post("/v1/chat/completions", json=CHAT | more, headers=key_of(name))


async def test_no_cache_is_shared_whatever_the_salt(front):
    async def saved_work(client, salt=""):
        before = front.encoder.describe().load.tiles_encoded
        answer = await client.generate(CAT, cache_salt=salt, **GREEDY)
        return bool(
            answer.usage.cached_tokens
        ), before == front.encoder.describe().load.tiles_encoded

    assert await saved_work(front.alice) == (False, False)
    assert await saved_work(front.alice) == (True, True)
    assert await saved_work(front.root) == (False, False)
    assert await saved_work(front.client, salt="alice") == (False, False)


async def test_a_caller_sees_and_gets_only_its_models(front, adapter):
    listed = (await front.http.get("/v1/models", headers=key_of("bob"))).json()["data"]
    assert [each["id"] for each in listed] == ["bobs"]
    adapter.reference.assert_parity(await front.bob.generate(CAT, **GREEDY), CAT, 12)
    hidden, missing = [await chat(front, "bob", model=name) for name in (front.model, "other")]
    assert hidden.status_code == missing.status_code == 404
    assert front.model not in missing.text


async def test_only_an_admin_sees_others_work_or_clears_it(front):
    with paused(front.decode.device.thread):
        asking = asyncio.ensure_future(chat(front, "carol", progress_id="mine"))
        await eventually(lambda: front.decode.describe().load.active_requests)
        for name, stage in [("carol", "decode"), ("alice", None)]:
            progress = await front.http.get("/progress/mine", headers=key_of(name))
            assert progress.json()["stage"] == stage
        assert not any(each.info.HasField("load") for each in (await front.alice.status()).workers)
        assert any(each.info.load.active_requests for each in (await front.root.status()).workers)
    await asking
    for route in ("GET /metrics", "GET /metrics/targets", "POST /cache/clear"):
        replies = [
            await front.http.request(*route.split(), headers=key_of(name))
            for name in ("nobody", "alice", "root")
        ]
        assert [each.status_code for each in replies] == [401, 403, 200]
    with pytest.raises(TriptychError, match="admin"):
        await front.alice.clear_caches()


async def test_past_max_running_the_answer_is_429(front):
    with paused(front.decode.device.thread):
        running = asyncio.gather(chat(front, "bob"), chat(front, "bob"))
        await eventually(lambda: front.decode.describe().load.active_requests == 2)
        refusal = await chat(front, "bob")
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "2")
        anthropic = await front.http.post("/v1/messages", json=CHAT, headers=key_of("bob"))
        assert anthropic.json()["error"]["type"] == "rate_limit_error"
    assert all(each.is_success for each in [*await running, await chat(front, "bob")])


async def test_past_tokens_per_minute_it_says_how_long_to_wait(front):
    answer = await front.carol.generate("x" * 100, max_tokens=20, min_tokens=20)
    debt = answer.usage.prompt_tokens + 20 - 60  # which is paid off at a token a second
    refusal = await chat(front, "carol")
    assert (refusal.status_code, "tokens_per_minute" in refusal.text) == (429, True)
    assert debt - 30 < int(refusal.headers["retry-after"]) <= debt
    with pytest.raises(TriptychError) as raised:
        await front.carol.generate("Hi")
    assert raised.value.retry_after_seconds > 30
    assert (await chat(front, "alice")).is_success


async def test_one_callers_backlog_does_not_stand_before_anothers_chat(front):
    order = []

    async def ask(name, at):
        await getattr(front, name).generate(f"{at} " + "x" * 700, max_tokens=2)
        order.append(name)

    with paused(front.prefill.device.thread):
        backlog = asyncio.gather(*(ask("alice", at) for at in range(40)))
        await eventually(lambda: front.gateway.cut_answers.__self__.active_requests == 40)
        await asyncio.sleep(0.5)
        ahead = front.prefill.describe().load.active_requests
        late = asyncio.ensure_future(ask("root", 40))
        await eventually(lambda: front.prefill.describe().load.active_requests > ahead)
    await asyncio.gather(backlog, late)
    assert order.index("root") <= 10


async def test_one_caller_cannot_fill_the_queue(stack, keys):
    async with beside(stack, api_keys=keys, api_key="own", max_queued_tokens=400) as front:
        with paused(front.prefill.device.thread):
            flood = [asyncio.ensure_future(chat(front, "alice")) for _ in range(30)]
            await eventually(lambda: sum(each.done() for each in flood) >= 15)
            other = asyncio.ensure_future(chat(front, "root"))
            await asyncio.sleep(0.3)
        assert {each.status_code for each in await asyncio.gather(*flood)} == {200, 429}
        assert (await other).is_success


async def test_usage_is_counted_by_caller_and_model_and_no_key_is_logged(front, keys, caplog):
    caplog.set_level(logging.DEBUG, "triptych")
    caplog.set_level(logging.DEBUG, "triptych_gateway")
    usage = (await chat(front, "bob")).json()["usage"]
    await chat(front, "nobody")
    keys.write_text(KEYS + "key-of-dave\n")
    metrics = (await front.http.get("/metrics", headers=key_of("root"))).text
    for kind in ("prompt", "completion"):
        labels = f'caller="bob",kind="{kind}",model="bobs"'
        assert f"triptych_usage_tokens_total{{{labels}}} {usage[f'{kind}_tokens']}.0" in metrics
    assert "it is not TOML" in caplog.text
    assert "key-of" not in caplog.text + metrics + str([vars(each) for each in caplog.records])


async def test_the_file_is_read_again_and_a_wrong_one_changes_nothing(front, keys):
    async def statuses():
        return [(await chat(front, name)).status_code for name in ("alice", "dave")]

    assert await statuses() == [200, 401]
    keys.write_text(KEYS.replace("alice", "dave"), encoding="utf-8-sig", newline="\r\n")
    assert await statuses() == [401, 200]
    for wrong in ("", "[alice", KEYS + "max_runing = 1"):
        keys.write_text(wrong)
        assert await statuses() == [401, 200]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (KEYS.encode("utf-16"), "save the file as UTF-8"),
        (b'key = "secret"', "needs a table"),
        (b"[a]\nkey = 1234", "in quotes"),
        (b'[a]\nkey = "secret"\n[b]\nkey = "secret"', "same key as a"),
        (b'[a]\nkey = "secret"\nmodels = "one"', "models: Input should be a valid list"),
        (b'[a]\nkey = "secret"\nadmin = "false"', "admin"),
    ],
)
async def test_a_wrong_file_is_named_at_the_start(stack, keys, content, cause):
    keys.write_bytes(content)
    with pytest.raises(StartupError, match=cause) as raised:
        async with beside(stack, api_keys=keys):
            pass
    assert "secret" not in str(raised.value)
