"""A request's id, its line in the log, and the account of its time."""

import asyncio
import logging
import time

import grpc
import pytest

from tests.support.documents import file_part, text_pdf
from tests.support.pictures import data_url, photo, saved
from tests.support.stack import WORKERS, crash, eventually, paused, running_stack, serve
from triptych import TriptychError, message
from triptych import v1 as pb
from triptych.telemetry.logs import add_ids

SECRET = "swordfish"
HI = [{"role": "user", "content": SECRET}]
CHAT = {"messages": HI, "max_tokens": 3}
ROUTES = {
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT,
    "/v1/responses": {"input": SECRET, "max_output_tokens": 3},
}
HOLD_SECONDS = 0.4


@pytest.fixture
def logged(caplog):
    """Gives the lines that have this id."""
    caplog.set_level(logging.INFO, "triptych")
    caplog.handler.addFilter(add_ids)

    def lines(request_id):
        assert SECRET not in caplog.text
        ids = f" request_id={request_id}"
        return [each.getMessage() for each in caplog.records if each.ids == ids]

    yield lines
    caplog.handler.removeFilter(add_ids)


def asking(part):
    return CHAT | {"messages": [{"role": "user", "content": [part]}]}


async def test_a_callers_id_reaches_every_stage_but_names_no_answer(stack, logged):
    body = asking({"type": "image_url", "image_url": data_url(photo())})
    first, second = [
        await stack.http.post("/v1/chat/completions", json=body, headers={"X-Request-Id": given})
        for given in ("Root=1-a/b", "Root=1-a/b")
    ]
    assert first.headers["x-request-id"] == "Root=1-a/b"
    assert first.json()["id"] != second.json()["id"]
    lines = "\n".join(logged("Root=1-a/b"))
    assert all(f"{role.title()}Service/" in lines for role in WORKERS)
    usage = first.json()["usage"]
    assert 'route="POST /v1/chat/completions" caller=127.0.0.1 status=200' in lines
    assert f"prompt_tokens={usage['prompt_tokens']} completion_tokens=3" in lines
    assert f"answer_id={first.json()['id'].removeprefix('chatcmpl-')}" in lines


async def test_an_id_is_bounded_and_forges_no_field(stack, logged):
    given = b'a status=200 "\xe2\x80\xa8' + b"x" * 1000
    reply = await stack.http.get("/nowhere%0AINFO", headers={"x-request-id": given})
    kept = reply.headers["x-request-id"]
    assert kept == "a_status=200_____".ljust(128, "x")
    [line] = logged(kept)
    assert 'route="GET /nowhere\\nINFO"' in line


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"content": f"{SECRET}{{"}, "is not JSON"),
        ({"json": CHAT | {"best_of": 2}}, "`best_of` is not supported"),
        ({"json": CHAT | {"temperature": SECRET}}, "temperature: Input should be a valid number"),
        ({"json": CHAT | {"model": SECRET}}, "is not served"),
        ({"json": asking(file_part(text_pdf("One"), pages=SECRET))}, "`pages` must be like"),
        ({"json": asking(file_part(saved(photo())[:2000]))}, "failed_stage=encode"),
    ],
)
async def test_a_refusal_has_an_id_and_one_line_with_its_cause(stack, logged, request_, cause):
    reply = await stack.http.post("/v1/chat/completions", **request_)
    assert reply.json()["error"]["request_id"] == reply.headers["x-request-id"]
    [line] = [each for each in logged(reply.headers["x-request-id"]) if "POST" in each]
    assert f"status={reply.status_code}" in line
    assert cause in line


async def test_a_wrong_key_is_logged_and_counted_on_both_fronts(stack, logged):
    shared = {role: getattr(stack, role) for role in WORKERS}
    async with running_stack(stack.model, running=shared, api_key="right") as guarded:
        reply = await guarded.http.post("/v1/messages", json=CHAT, headers={"x-api-key": SECRET})
        with pytest.raises(grpc.aio.AioRpcError) as raised:
            await guarded.stub("gateway").Status(pb.StatusRequest())
        metrics = (await guarded.http.get("/metrics")).text
    assert reply.json()["request_id"] == reply.headers["request-id"]
    for request_id in (
        reply.headers["x-request-id"],
        raised.value.trailing_metadata()["x-request-id"],
    ):
        [line] = logged(request_id)
        assert line.startswith("UNAUTHENTICATED")
    assert 'triptych_requests_total{code="UNAUTHENTICATED"} 2.0' in metrics


async def test_grpc_takes_and_returns_the_id(stack, logged):
    request = pb.GenerateRequest(messages=[message("user", SECRET)], sampling={"max_tokens": 2})
    call = stack.stub("gateway").Generate(request, metadata=[("x-request-id", "mine")])
    *_, last = [each async for each in call]
    assert last.request_id == (await call.trailing_metadata())["x-request-id"] == "mine"
    assert len(logged("mine")) == 3
    with pytest.raises(TriptychError) as raised:
        await stack.client.generate(SECRET, temperature=-1)
    [line] = logged(raised.value.request_id)
    assert "GatewayService/Generate caller=127.0.0.1" in line
    assert "temperature" in line


async def test_a_caller_that_leaves_is_logged(stack, logged):
    with paused(stack.prefill.device.thread):
        asked = stack.http.post("/v1/messages", json=CHAT, headers={"x-request-id": "gone"})
        leaving = asyncio.create_task(asked)
        await eventually(lambda: stack.prefill.describe().load.active_requests)
        leaving.cancel()
        await eventually(lambda: len(logged("gone")) == 2)
    assert all(line.startswith("CANCELLED") for line in logged("gone"))


@pytest.mark.parametrize("route", ROUTES)
async def test_every_api_has_timings_that_fit_in_the_whole(stack, route):
    started = time.perf_counter()
    timings = (await stack.http.post(route, json=ROUTES[route])).json()["timings"]
    assert 0 < sum(timings.values()) < time.perf_counter() - started
    assert set(timings) == set(pb.Timings.DESCRIPTOR.fields_by_name)
    streamed = await stack.http.post(route, json=ROUTES[route] | {"stream": True})
    assert streamed.text.count('"timings"') == 1


@pytest.mark.parametrize(
    ("role", "stage"), list(zip(WORKERS, ["encode", *WORKERS[1:]], strict=True))
)
async def test_a_queue_counts_as_waiting_for_that_stage(stack, role, stage):
    worker = getattr(stack, role)
    with paused(worker.device.thread):
        asked = asyncio.create_task(stack.client.generate("Hi", images=[photo()], max_tokens=3))
        await eventually(lambda: worker.describe().load.active_requests)
        await asyncio.sleep(HOLD_SECONDS)
        held_until = time.perf_counter()
    timings = (await asked).timings
    assert getattr(timings, f"{stage}_wait_seconds") > HOLD_SECONDS / 2
    if role != "encoder":  # which decodes the image meanwhile
        assert 0 < getattr(timings, f"{stage}_seconds") < time.perf_counter() - held_until + 0.2


async def test_an_outage_and_the_attempt_that_it_spoilt_count_as_waiting(stack):
    async with running_stack(stack.model) as ours:
        with paused(ours.prefill.device.thread):
            asked = asyncio.create_task(ours.client.generate("Hi", max_tokens=3))
            await eventually(lambda: ours.prefill.describe().load.active_requests)
            started = time.perf_counter()
            await asyncio.sleep(HOLD_SECONDS)
            await crash(ours.prefill)
        port = int(ours.prefill.server.address.rpartition(":")[2])
        away = time.perf_counter() - started
        async with serve("prefill", stack.model, port=port):
            assert (await asked).timings.worker_wait_seconds > away


async def test_a_combined_worker_counts_each_roles_own_requests(tiny):
    async with running_stack(tiny("smolvlm"), topology="epd") as stack:
        worker, [encoder, _] = stack.encoder, stack.encoder.stages
        with paused(worker.device.thread):
            images = [photo(name, (200, 200)) for name in ("coffee", "rocket", "chelsea")]
            asked = asyncio.gather(
                *(stack.client.generate("Hi", images=[each], max_tokens=2, n=2) for each in images)
            )
            await eventually(
                lambda: [each.active for each in worker.describe().load.requests] == [3, 3]
            )
            assert len(encoder._batcher.waiting) > 3
            workers = (await stack.http.get("/status")).json()["workers"]
            assert worker.describe().load.active_requests == 3
        await asked
    counts = {each["role"]: (each["active_requests"], each["waiting_requests"]) for each in workers}
    assert counts.pop("encoder") in [(3, 1), (3, 2)]  # the batch that is held up is not waiting
    assert counts.pop("decode") == (0, 0)
    assert counts["prefill"][0] == 3
