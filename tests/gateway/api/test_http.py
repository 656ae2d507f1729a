"""The OpenAI-compatible front."""

import asyncio
import json
import os

import openai
import pytest

from tests.support.pictures import data_url, photo
from tests.support.stack import eventually, paused, running_stack
from triptych import TriptychError
from triptych.runner.cpu.runner import NativeRunner
from triptych_gateway.gateway import Gateway

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4, "temperature": 0}


def saying(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def after_a_turn(**assistant):
    return {"messages": [*HELLO["messages"], {"role": "assistant"} | assistant, *HELLO["messages"]]}


async def test_choices_that_start_out_of_order_stay_apart_in_openais_sdk(stack, sdk, monkeypatch):
    async def last_choice_first(gateway, request, original=Gateway.generate):
        responses = [response async for response in original(gateway, request)]
        for response in sorted(responses, key=lambda each: -each.choice_index):
            yield response

    request = HELLO | {"model": stack.model, "n": 3, "seed": 1, "temperature": 1}
    request["extra_body"] = {"logit_bias": dict.fromkeys(map(str, range(65, 90)), 30)}
    whole = await sdk.chat.completions.create(**request)
    monkeypatch.setattr(Gateway, "generate", last_choice_first)
    async with sdk.chat.completions.stream(**request) as stream:
        await stream.until_done()
    texts = [choice.message.content for choice in stream.current_completion_snapshot.choices]
    assert texts == [choice.message.content for choice in whole.choices]
    assert len(set(texts)) == 3


@pytest.mark.parametrize("detail", ["low", "auto"])
async def test_whole_streamed_and_grpc_answers_agree(stack, sdk, detail):
    picture = photo(size=(600, 600))
    expected = await stack.client.generate(
        "What?", images=[picture], detail=detail, temperature=0, max_tokens=24
    )
    [model] = (await sdk.models.list()).data
    image = {"type": "image_url", "image_url": {"url": data_url(picture), "detail": detail}}
    request = saying(image, {"type": "text", "text": "What?"})
    request |= {"model": model.id, "temperature": 0, "max_completion_tokens": 24}

    whole = await sdk.chat.completions.create(**request)
    assert whole.choices[0].message.content == expected.text
    assert whole.choices[0].finish_reason == expected.finish_reason
    assert whole.usage.prompt_tokens == expected.usage.prompt_tokens
    assert whole.usage.total_tokens == expected.usage.prompt_tokens + len(expected.token_ids)

    stream = await sdk.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = [chunk async for chunk in stream]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-1].choices[0].finish_reason == expected.finish_reason
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


async def test_options_that_change_nothing_are_taken(stack):
    neutral = {"n": 1, "stop": None, "user": "u", "presence_penalty": 0.0, "tools": []}
    neutral |= {"metadata": {"team": "a"}, "request_id": "b", "x_from_the_future": [1]}
    options = {"ignore_eos": True, "min_tokens": 4, "top_k": -1, "seed": 1}
    response = await stack.http.post(CHAT, json=HELLO | neutral | options)
    assert response.json()["usage"]["completion_tokens"] == 4


@pytest.mark.parametrize(
    ("change", "same_as"),
    [
        ({"temperature": 1, "top_p": 0}, {}),
        ({"extra_body": {}}, {}),
        (after_a_turn(content=None), after_a_turn(content="")),
        (after_a_turn(refusal=None, tool_calls=None), after_a_turn(content="")),
    ],
)
async def test_what_clients_send_for_nothing_is_taken(stack, change, same_as):
    one, other = [
        (await stack.http.post(CHAT, json=HELLO | each)).json() for each in (change, same_as)
    ]
    assert one["choices"] == other["choices"]


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        ({"n": 129}, 400, "--max-choices"),
        ({"logit_bias": {"cat": 1}}, 400, "logit_bias"),
        ({"top_logprobs": 2}, 400, "needs"),
        ({"response_format": {"type": "json_schema"}}, 400, "needs json_schema.schema"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, 400, "more than one"),
        ({"structured_outputs": {"grammar": "a"}}, 400, "`grammar`"),
        ({"extra_body": {"guided_choice": ["red"]}}, 400, "lift its fields out"),
        ({"messages": [{"role": "user", "content": None}]}, 400, "needs parts"),
        ({"temprature": 0}, 400, "did you mean `temperature`"),
        ({"metadata": json.loads("[" * 100 + "]" * 100)}, 400, "--max-json-depth"),
        ({"metadata": [[]] * 200_000}, 400, "--max-json-items"),
        ({"modalities": ["audio"]}, 400, "`modalities`"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, 400, "tool_calls.0.function"),
        (saying({"type": "video_url"}), 400, "video_url"),
        ({"tools": [{"type": "function"}]}, 400, "tools.0.function"),
        ({"use_beam_search": True}, 400, "`use_beam_search`"),
        (saying({"type": "input_audio"}), 400, "input_audio"),
        (saying({"type": "image_url", "image_url": "cat.png"}), 400, "must begin with"),
        ({"messages": [{"role": "tool", "content": "4"}]}, 400, "tool_call_id"),
        ({"messages": []}, 400, "messages is empty"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"max_tokens": 2**40}, 400, "max_tokens"),
        ({"top_p": 2, "stream": True}, 400, "top_p"),
        ({"model": "gpt-4o"}, 404, "gpt-4o"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_refusals_name_their_cause(stack, change, status, cause):
    response = await stack.http.post(CHAT, content=json.dumps(HELLO | change))
    assert response.status_code == status
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000], ids=len)
async def test_a_body_that_is_no_request(stack, body):
    response = await stack.http.post(CHAT, content=body)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_argument")


async def test_bodies_saved_in_other_ways_give_the_same_answer(stack):
    image = {"type": "image_url", "image_url": {"url": data_url(photo())}}
    document = HELLO | saying(image, {"type": "text", "text": 'Это 猫, "قطة" 🌍\\ [{\n'})
    plain = json.dumps(document, ensure_ascii=False)
    bodies = [
        *(plain.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        json.dumps(document).replace("/", "\\/"),
        json.dumps(document, indent="\t", sort_keys=True).replace("\n", "\r\n") + "\r\n",
        json.dumps(document | {"max_tokens": 4.0, "temperature": "0", "stop": None}),
    ]
    answers = [(await stack.http.post(CHAT, content=body)).json() for body in bodies]
    assert (
        len({json.dumps([each["choices"], each["usage"]["total_tokens"]]) for each in answers}) == 1
    )


async def test_the_body_limit(stack):
    async def chunks():
        for _ in range(3):
            yield b" " * 600

    async with running_stack(stack.model, gateway={"max_request_bytes": 1000}) as limited:
        for body in (b" " * 1001, chunks()):
            response = await limited.http.post(CHAT, content=body)
            assert response.status_code == 413
            assert "--max-request-bytes" in response.text
        with pytest.raises(TriptychError, match="--max-request-bytes"):
            await limited.client.generate("x" * 1001)


async def test_a_failure_in_mid_stream_is_an_error_event(stack, sdk, monkeypatch):
    def failing(runner, batch, original=NativeRunner.__call__):
        if batch.query_lengths == [1]:
            raise RuntimeError("the GPU fell off the bus")
        return original(runner, batch)

    monkeypatch.setattr(NativeRunner, "__call__", failing)
    stream = await sdk.chat.completions.create(model=stack.model, stream=True, **HELLO)
    await anext(stream)
    with pytest.raises(openai.APIError, match=r"decode .* fell off the bus"):
        _ = [chunk async for chunk in stream]
    assert (await stack.http.post(CHAT, json=HELLO)).status_code == 500


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_disconnect_stops_the_work(stack, role, stream):
    worker = getattr(stack, role)
    with paused(worker.device.thread):
        asking = asyncio.create_task(stack.http.post(CHAT, json=HELLO | {"stream": stream}))
        await eventually(lambda: worker.describe().load.active_requests)
        asking.cancel()
        await eventually(lambda: not worker.describe().load.active_requests)
    assert asking.cancelled()


async def test_health_and_status(stack):
    assert (await stack.http.get("/health")).status_code == 200
    before = (await stack.http.get("/status")).json()["workers"]
    await stack.client.generate("Hi", images=[photo(), photo("coffee")], max_tokens=2)
    await stack.assert_nothing_held()
    workers = (await stack.http.get("/status")).json()["workers"]
    assert [worker["role"] for worker in workers] == ["encoder", "prefill", "decode"]
    assert workers[0]["tiles_encoded"] == before[0]["tiles_encoded"] + 2
    for worker in workers:
        assert worker["address"] == getattr(stack, worker["role"]).server.address
        assert (worker["pid"], worker["healthy"]) == (os.getpid(), True)
        assert worker["active_requests"] == worker["leases"] == 0
