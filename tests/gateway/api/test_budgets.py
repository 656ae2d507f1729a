"""Requests that are large, slow or refused hurt no other."""

import asyncio
import gc
import json
from contextlib import suppress

import grpc
import pytest

from tests.support.pictures import data_url, photo
from tests.support.stack import WORKERS, refused, running_stack
from triptych import TriptychError
from triptych import v1 as pb
from triptych_gateway.api.openai import whole_completion
from triptych_gateway.inputs.template import ChatTemplate
from triptych_gateway.outputs.outbox import Outbox
from triptych_gateway.request.generation import GenerationRequest, PreparedRequest

CHAT = "/v1/chat/completions"
MIB = 2**20
IMAGE = {"type": "image_url", "image_url": {"url": data_url(photo())}}
LOOK = {"messages": [{"role": "user", "content": [IMAGE]}], "max_tokens": 2}


@pytest.fixture
def uncollected():
    """Counts the requests that are alive, while only reference counts can free them."""

    def count():
        kinds = (GenerationRequest, PreparedRequest, pb.GenerateRequest, pb.EncodeRequest)
        return sum(type(each) in kinds for each in gc.get_objects())

    gc.collect()
    gc.disable()
    before = count()
    yield lambda: count() - before
    gc.enable()


@pytest.mark.parametrize("refuser", ["gateway", "sampling", "encoder", "prefill", None])
async def test_a_request_is_freed_as_it_ends(stack, uncollected, refuser):
    options = {"gateway": {"model": "another"}, "sampling": {"top_p": 2}}.get(refuser, {})
    part = pb.Part(image=pb.Image(url=IMAGE["image_url"]["url"]))
    worker = getattr(stack, refuser) if refuser in WORKERS else stack.decode
    with worker.handling(pb.STAGE_PREFILL, "another") as in_queue:
        in_queue.add(10**9 if refuser in WORKERS else 0)
        for at in range(10):
            response = await stack.http.post(CHAT, json=LOOK | options | {"cache_salt": f"h{at}"})
            assert response.is_success == (refuser is None)
            call = stack.channels["gateway"].unary_stream("/triptych.v1.GatewayService/Generate")(
                pb.GenerateRequest(
                    messages=[pb.Message(role=pb.ROLE_USER, parts=[part])],
                    model=options.get("model"),
                    sampling=pb.Sampling(max_tokens=2, top_p=options.get("top_p")),
                    cache_salt=f"g{at}",
                ).SerializeToString()
            )
            with suppress(grpc.RpcError):
                _ = [each async for each in call]
            assert (await call.code() == grpc.StatusCode.OK) == (refuser is None)
    await stack.assert_nothing_held()
    assert uncollected() <= 3  # a pool's idle threads may each refer to their last


async def test_uploads_that_stall_get_a_408_and_give_their_memory_back(stack):
    async def upload(*pauses):
        reader, writer = await asyncio.open_connection("127.0.0.1", small.http.base_url.port)
        length = len(body) + 4 * MIB
        writer.write(
            f"POST {CHAT} HTTP/1.1\r\nhost: a\r\ncontent-length: {length}\r\n\r\n".encode()
        )
        for seconds in pauses:
            await asyncio.sleep(seconds)
            writer.write(b" " * MIB)
        if len(pauses) == 4:
            writer.write(body)
        response = await reader.readuntil(b"}}" if len(pauses) < 4 else b"\r\n")
        writer.close()
        return response.decode()

    body = json.dumps(LOOK).encode()
    workers = {role: getattr(stack, role) for role in WORKERS}
    limits = {"upload_timeout_seconds": 2, "max_queued_bytes": 20 * MIB}
    async with running_stack(stack.model, running=workers, **limits) as small:
        *stalled, slow = await asyncio.gather(
            *(upload(0, 0) for _ in range(9)), upload(0, 0.8, 0.8, 0.8)
        )
        assert all("408" in each and "--upload-timeout-seconds" in each for each in stalled)
        assert "200" in slow
        assert (await small.http.post(CHAT, json=LOOK)).status_code == 200


@pytest.mark.parametrize(
    ("role", "method", "field"),
    [
        ("gateway", "GatewayService/Prepare", pb.PrepareRequest(messages=[{"parts": [{}]}])),
        ("encoder", "EncoderService/Encode", pb.EncodeRequest(images=[{}])),
        ("prefill", "PrefillService/Prefill", pb.PrefillRequest(prompt={"token_ids": [1] * 99})),
    ],
    ids=["parts", "images", "numbers"],
)
async def test_grpc_has_the_limit_on_items_too(stack, role, method, field):
    call = stack.channels[role].unary_unary(f"/triptych.v1.{method}")
    once = field.SerializeToString()
    with refused("INVALID_ARGUMENT", "--max-json-items"):
        await call(once * (6_000_000 // len(once)))


async def test_text_far_past_the_context_is_not_all_tokenised(stack, monkeypatch):
    monkeypatch.setattr(ChatTemplate, "token_ids", None)
    context = stack.decode.checkpoint.context_tokens
    with pytest.raises(TriptychError, match="characters cannot fit in the context"):
        await stack.client.generate("word " * context)


@pytest.mark.parametrize("chunk_bytes", [100, MIB])
async def test_a_whole_completion_equals_the_streamed_one(stack, sdk, monkeypatch, chunk_bytes):
    monkeypatch.setattr(whole_completion, "CHUNK_BYTES", chunk_bytes)
    request = LOOK | {"model": stack.model, "n": 3, "seed": 1, "max_tokens": 6}
    request |= {"logprobs": True, "top_logprobs": 5}
    whole = await sdk.chat.completions.create(**request)
    async with sdk.chat.completions.stream(**request) as stream:
        await stream.until_done()

    def summary(choice):
        tokens = [(each.bytes, len(each.top_logprobs)) for each in choice.logprobs.content]
        return choice.index, choice.message.content, choice.finish_reason, tokens

    streamed = stream.current_completion_snapshot
    assert list(map(summary, whole.choices)) == list(map(summary, streamed.choices))


async def test_reading_a_backlog_lets_other_requests_run():
    async def produce(send):
        for number in range(1000):
            send(number)

    async def look():
        while not read:  # noqa: ASYNC110
            await asyncio.sleep(0)
        return len(read)

    read = []
    looking = asyncio.create_task(look())
    async for number in Outbox().relay(produce):
        read.append(number)
    assert read == list(range(1000))
    assert await looking < 100
