"""No image and no tile is encoded twice. Shown by counters, with the parity rule throughout."""

import asyncio
import io

import pytest
from PIL import Image

from tests.support.by_hand import ByHand
from tests.support.pictures import photo, saved
from tests.support.reference import reference_for
from tests.support.stack import eventually, fleet, paused, refused, running_stack
from triptych import message
from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.runner.vision.tower import VisionTower


def tiles(*encoders):
    return [encoder.describe().load.tiles_encoded for encoder in encoders]


def after_text(text, *pictures):
    """New text first, so that the prefix cache cannot help."""
    return [message("system", text), message("user", "What is this?", pictures)]


async def check(stack, messages, **options):
    answer = await stack.client.generate(messages, temperature=0, max_tokens=12, **options)
    reference_for(stack.model).assert_parity(answer, messages, 12)
    return answer


def with_a_corner_changed(picture):
    changed = picture.copy()
    changed.paste("red", (2, 2, 9, 9))
    return changed


async def test_a_repeated_image_is_encoded_once_for_each_detail_and_salt(stack):
    [start], picture = tiles(stack.encoder), photo(size=(600, 600))
    for text in "ab":
        await check(stack, after_text(text, picture, picture))
    assert tiles(stack.encoder) == [start + 1]
    await stack.client.generate("Hi", images=[picture], detail="low", max_tokens=1)
    await check(stack, after_text("a", picture), cache_salt="another tenant")
    assert tiles(stack.encoder) == [start + 3]


async def test_the_least_recently_used_goes_and_the_leased_stays(stack):
    pictures = [photo(name, (112, 56)) for name in ("astronaut", "chelsea", "coffee", "rocket")]
    async with running_stack(stack.model, encoder={"embedding_pool_tokens": 24}) as small:

        async def encodes(at):
            [before] = tiles(small.encoder)
            await check(small, after_text(f"{before} {at} {next(turns)}", pictures[at]))
            await small.assert_nothing_held()
            return tiles(small.encoder)[0] - before

        turns = iter(range(99))
        assert [await encodes(at) for at in (0, 1, 2, 0, 3, 0, 2, 1)] == [1, 1, 1, 0, 1, 0, 0, 1]
        async with ByHand(small, after_text("held", pictures[0])) as walk:
            request = await walk.prefill_request()
            for width in range(113, 120):
                await small.client.generate("Hi", images=[photo(size=(width, 56))], max_tokens=1)
            token_ids = await walk.decode(await walk.decode_request(request))
    assert token_ids == (await check(stack, walk.messages)).token_ids[:8]


async def test_two_encoders_and_one_image_sent_ten_times_at_once_and_in_turn(stack):
    async with fleet(stack.model, [2, 1, 1]) as ours:
        requests = [after_text(f"{at}", photo()) for at in range(20)]
        await asyncio.gather(*(check(ours, each) for each in requests[:10]))
        for each in requests[10:]:
            await check(ours, each)
        assert sorted(tiles(*ours.encoder)) == [0, 1]
        await check(
            ours, after_text("spread", *(photo("coffee", (90, 90 + at)) for at in range(4)))
        )
        assert sorted(tiles(*ours.encoder)) == [2, 3]


async def test_a_shared_encode_outlives_the_request_that_began_it(stack):
    [start] = tiles(stack.encoder)
    with paused(stack.encoder.device.thread):
        blocker = asyncio.create_task(check(stack, after_text("blocks", photo("coffee"))))
        await eventually(lambda: stack.encoder.leases)
        first, second, alone = (
            asyncio.create_task(check(stack, after_text(text, photo(name))))
            for text, name in [("a", "rocket"), ("b", "rocket"), ("c", "chelsea")]
        )
        await eventually(lambda: len(stack.encoder.leases) == 4)
        first.cancel(), alone.cancel()
        await eventually(lambda: stack.encoder.describe().load.active_requests == 2)
    await asyncio.gather(blocker, second)
    assert tiles(stack.encoder) == [start + 2]


@pytest.mark.parametrize(
    ("family", "size", "count"), [("smolvlm", 96, 10), ("llava_next", 56, 5), ("internvl", 96, 10)]
)
async def test_only_changed_tiles_and_the_overview_are_encoded_again(tiny, family, size, count):
    screenshot = photo(size=(size, size))
    async with running_stack(tiny(family)) as stack:
        await check(stack, after_text("a", screenshot))
        assert tiles(stack.encoder) == [count]
        await check(stack, after_text("a", with_a_corner_changed(screenshot)))
        assert tiles(stack.encoder) == [count + 2]
        await check(stack, after_text("a", Image.new("RGB", (size, size), "navy")))
        assert tiles(stack.encoder) == [count + 3]  # every tile of it is the same
        await check(stack, after_text("a", saved(screenshot, "BMP")))
        assert tiles(stack.encoder) == [count + 3]
        await stack.client.clear_caches()
        await check(stack, after_text("a", screenshot))
        assert tiles(stack.encoder) == [2 * count + 3]
        await stack.assert_nothing_held()


async def test_one_images_tiles_spread_and_find_their_encoders_again(tiny):
    screenshot = photo(size=(96, 96))
    async with fleet(tiny("smolvlm"), [2, 1, 1]) as ours:
        await check(ours, after_text("a", screenshot))
        assert tiles(*ours.encoder) == [5, 5]
        await check(ours, after_text("b", with_a_corner_changed(screenshot)))
        assert sum(tiles(*ours.encoder)) == 12


async def test_spread_requests_cannot_deadlock_full_encoders(tiny):
    pictures = [photo("coffee", (96, 70 + at)) for at in range(12)]
    async with fleet(tiny("smolvlm"), [2, 1, 1], embedding_pool_tokens=40) as ours:
        asking = [check(ours, after_text("a", picture)) for picture in pictures]
        await asyncio.wait_for(asyncio.gather(*asking), 120)


async def test_prefill_reads_the_text_and_the_first_image_while_the_second_encodes(stack):
    first, second = photo("chelsea", (224, 112)), photo("coffee", (224, 112))
    await check(stack, after_text("warm", first))
    messages, start = after_text("x" * 40, first, second), stack.prefill.describe().load
    prompt = (await stack.stub("gateway").Prepare(pb.PrepareRequest(messages=messages))).prompt
    due = start.tokens_computed + prompt.images[1].spans[0].start
    with paused(stack.encoder.device.thread):
        asking = asyncio.create_task(check(stack, messages))
        await eventually(lambda: stack.prefill.describe().load.tokens_computed == due)
    await asking


async def test_prompts_that_wait_for_an_encoder_leave_room_for_text(stack):
    async with running_stack(stack.model, kv_pool_tokens=256, max_batch_size=4) as small:
        with paused(small.encoder.device.thread):
            pictures = [photo(size=(120 + at, 90)) for at in range(8)]
            asking = asyncio.gather(*(check(small, after_text("a", each)) for each in pictures))
            await eventually(lambda: small.prefill.describe().load.active_requests == 8)
            await check(small, [message("user", "x" * 80)])
        await asking
        await small.assert_nothing_held()


async def test_a_deferred_ticket_carries_its_encodes_error_and_is_not_cached(stack, monkeypatch):
    async with ByHand(stack, after_text("a", photo())) as walk:
        request = walk.encode_request()
        request.defer = True
        with monkeypatch.context() as patch:
            patch.setattr(VisionTower, "encode", lambda *batch: 1 / 0)
            with paused(stack.encoder.device.thread):
                [image] = (await stack.stub("encoder").Encode(request)).images
            ticket, owner = image.segments[0].ticket, stack.stub("encoder", "Transfer")
            with refused("INTERNAL", "division by zero"):
                await owner.Transfer(pb.TransferRequest(ticket=ticket, transfer_id="a"))
            prefill = pb.PrefillRequest(prompt=walk.prepared.prompt, images=[image])
            with refused("INTERNAL", "the encoder"):
                await stack.stub("prefill").Prefill(prefill)
        await check(stack, walk.messages)
        request.tiles.add().indices.append(0)
        with refused("INVALID_ARGUMENT", "0 separate ones"):
            await stack.stub("encoder").Encode(request)


async def test_a_damaged_image_is_named_by_its_place_in_the_request(tiny):
    """Each of the two encoders gets only some of the images."""
    file = io.BytesIO()
    photo(size=(300, 300)).save(file, "PNG")
    images = [*(photo(size=(60, 60 + at)) for at in range(3)), file.getvalue()[:5000]]
    async with fleet(tiny("qwen2_5_vl"), [2, 1, 1]) as ours:
        with pytest.raises(InvalidRequest, match="image 4: "):
            await ours.client.generate("What?", images=images)
        assert (await ours.client.generate("What?", images=images[:3], max_tokens=1)).token_ids


@pytest.mark.parametrize(("batch_tokens", "tickets"), [(1, 5), (8192, 1)], ids=["cpu", "gpu"])
async def test_an_images_tiles_share_a_few_tickets(tiny, batch_tokens, tickets):
    async with running_stack(tiny("smolvlm"), max_batch_tokens=batch_tokens) as stack:
        with paused(stack.encoder.device.thread):
            asking = asyncio.create_task(check(stack, after_text("", photo(size=(96, 96)))))
            await eventually(lambda: stack.encoder.leases)
            assert len(stack.encoder.leases) == tickets
        await asking
        assert tiles(stack.encoder) == [10]
