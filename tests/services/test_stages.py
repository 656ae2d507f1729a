"""Each stage, called directly."""

import asyncio

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from tests.support.by_hand import ByHand
from tests.support.pictures import photo, saved
from tests.support.reference import reference_for
from tests.support.stack import eventually, paused, refused
from triptych import TriptychError, message
from triptych import v1 as pb
from triptych.runner.cpu.runner import NativeRunner
from triptych.runner.vision.tower import VisionTower

CAT = [message("user", "What is this?", [photo("chelsea")])]


@pytest.mark.parametrize("role", ["encoder", "prefill", "decode", "gateway"])
async def test_health_and_reflection(stack, role):
    name, channel = f"triptych.v1.{role.title()}Service", stack.channels[role]
    for service in ("", name):
        check = health_pb2.HealthCheckRequest(service=service)
        async for health in health_pb2_grpc.HealthStub(channel).Watch(check, timeout=10):
            if health.status == health_pb2.HealthCheckResponse.SERVING:
                break
    ask = reflection_pb2.ServerReflectionRequest
    call = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
        iter([ask(list_services=""), ask(file_containing_symbol=name)])
    )
    listed, described = [reply async for reply in call]
    assert name in [service.name for service in listed.list_services_response.service]
    assert described.file_descriptor_response.file_descriptor_proto


async def test_a_walk_by_hand_equals_generate(stack):
    answer = await stack.client.generate(CAT, temperature=0, max_tokens=8)
    async with ByHand(stack, CAT) as walk:
        token_ids = await walk.decode(await walk.decode_request())
    assert token_ids == answer.token_ids
    text = await stack.stub("gateway").Detokenize(pb.DetokenizeRequest(token_ids=token_ids))
    assert text.text == answer.text
    with refused("INVALID_ARGUMENT", "vocabulary"):
        await stack.stub("gateway").Detokenize(pb.DetokenizeRequest(token_ids=[10**6]))


def swap_grid(request):
    grid = request.prompt.images[0].grid
    grid.height_patches, grid.width_patches = grid.width_patches, grid.height_patches


def segment(request):
    return request.images[0].segments[0]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda r: r.ClearField("prompt"), "token_ids is empty"),
        (lambda r: r.prompt.token_ids.append(10**6), "past the vocabulary"),
        (lambda r: r.prompt.token_ids.extend([5] * 1024), "context of 1024"),
        (lambda r: r.prompt.ClearField("images"), "placeholders exactly"),
        (lambda r: setattr(r.prompt.images[0].spans[0], "count", 2**32 - 1), "placeholders"),
        (lambda r: r.prompt.images[0].ClearField("grid"), "grid of image 1"),
        (swap_grid, "another grid"),
        (lambda r: r.ClearField("images"), "embeddings came for 0"),
        (lambda r: segment(r).ClearField("spans"), "spans differ"),
        (lambda r: segment(r).ClearField("ticket"), "no ticket"),
        (lambda r: setattr(segment(r).rows, "start", 1), "rows must name"),
        (lambda r: setattr(segment(r).ticket.owner, "address", "nowhere"), "not host:port"),
        (lambda r: setattr(r.sampling, "temperature", float("nan")), "temperature"),
        (lambda r: setattr(r.sampling, "logprobs", 21), "--max-logprobs"),
        (lambda r: setattr(r.sampling.format, "regex", "("), "format"),
        (lambda r: r.generated_token_ids.extend([5] * 8), "already reached"),
        (lambda r: setattr(r.rendezvous, "room", 1), "rendezvous"),
    ],
)
async def test_prefill_checks_its_request(stack, spoil, cause):
    async with ByHand(stack, CAT) as walk:
        request = await walk.prefill_request()
        spoil(request)
        with refused("INVALID_ARGUMENT", cause):
            await stack.stub("prefill").Prefill(request)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda r: r.ClearField("generated_token_ids"), "token from Prefill"),
        (lambda r: r.generated_token_ids.append(5), "another prompt"),
        (swap_grid, "another prompt"),
        (lambda r: setattr(r.handoff.rendezvous, "room", 1), "rendezvous"),
    ],
)
async def test_decode_checks_its_request(stack, spoil, cause):
    async with ByHand(stack, CAT) as walk:
        request = await walk.decode_request()
        spoil(request)
        with refused("INVALID_ARGUMENT", cause):
            await walk.decode(request)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda r: r.ClearField("images"), "images is empty"),
        (lambda r: r.layouts.add(), "one entry for each image"),
        (lambda r: setattr(r.images[0], "data", saved(photo(size=(300, 300)))), "do not fit"),
        (lambda r: setattr(r.images[0], "data", saved(photo(), "JPEG")[:1500]), "truncated"),
        (lambda r: setattr(r.images[0], "url", "file:///a.png"), "--allowed-media-path"),
    ],
)
async def test_the_encoder_checks_its_request(stack, spoil, cause):
    async with ByHand(stack, CAT) as walk:
        request = walk.encode_request()
        spoil(request)
        with refused("INVALID_ARGUMENT", cause):
            await stack.stub("encoder").Encode(request)


async def ask_together(stack, pictures):
    """The first picture occupies the encoder, so that the others queue and share a batch."""

    def ask(picture):
        asking = stack.client.generate("What?", images=[picture], temperature=0, max_tokens=8)
        return asyncio.create_task(asking)

    with paused(stack.encoder.device.thread):
        tasks = [ask(picture) for picture in pictures]
        await eventually(lambda: stack.encoder.describe().load.waiting_requests)
        await eventually(lambda: stack.encoder.describe().load.active_requests == len(tasks))
        await asyncio.sleep(0.2)
    return await asyncio.gather(*tasks, return_exceptions=True)


async def test_the_encoder_batches_across_requests(stack):
    pictures = [photo("chelsea", (56 + 28 * at, 56)) for at in range(5)]
    before = stack.encoder.describe().load.batches
    answers = await ask_together(stack, pictures)
    assert stack.encoder.describe().load.batches - before < len(pictures)
    for answer, picture in zip(answers, pictures, strict=True):
        reference_for(stack.model).assert_parity(answer, [message("user", "What?", [picture])], 8)


async def test_an_image_that_breaks_the_tower_fails_alone(stack, monkeypatch):
    def fragile(tower, pictures, *rest, original=VisionTower.encode):
        if any(picture.size[0] == 57 for picture in pictures):
            raise RuntimeError("out of memory")
        original(tower, pictures, *rest)

    monkeypatch.setattr(VisionTower, "encode", fragile)
    *good, bad = await ask_together(stack, [photo(size=(wide, 56)) for wide in (56, 58, 59, 57)])
    assert [len(answer.token_ids) for answer in good] == [8] * 3
    assert (bad.code, "encoder" in str(bad), "out of memory" in str(bad)) == (
        "INTERNAL",
        True,
        True,
    )


async def test_logits_that_are_not_numbers_are_an_error(stack, monkeypatch):
    run = NativeRunner.__call__
    monkeypatch.setattr(NativeRunner, "__call__", lambda *step: run(*step) * float("nan"))
    with pytest.raises(TriptychError, match="not finite"):
        await stack.client.generate("Hi")


async def test_a_failed_step_is_an_error_and_the_engine_goes_on(stack, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(NativeRunner, "__call__", lambda *step: 1 / 0)
        with pytest.raises(TriptychError, match=r"prefill .* step failed"):
            await stack.client.generate("Hi")
    assert (await stack.client.generate("Hi", max_tokens=3, min_tokens=3)).finish_reason == "length"


@pytest.mark.parametrize("role", ["encoder", "prefill", "decode"])
async def test_a_cancel_frees_everything_and_spares_the_next_request(stack, role):
    worker, cup = getattr(stack, role), [message("user", "And this?", [photo("coffee")])]
    steps = stack.decode.describe().load.batches
    with paused(worker.device.thread):
        doomed = asyncio.create_task(stack.client.generate(CAT, max_tokens=900, ignore_eos=True))
        await eventually(lambda: any(pool.used_rows for pool in worker.describe().load.pools))
        await asyncio.sleep(0.1)
        doomed.cancel()
        await eventually(lambda: not worker.describe().load.active_requests)
        following = asyncio.create_task(stack.client.generate(cup, temperature=0, max_tokens=8))
        await eventually(lambda: worker.describe().load.active_requests)
    reference_for(stack.model).assert_parity(await following, cup, 8)
    assert stack.decode.describe().load.batches - steps <= 8
