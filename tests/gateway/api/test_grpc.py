"""GatewayService/Generate: sampling, stopping and refusals."""

import asyncio
import json
import shutil
import threading
from pathlib import Path

import pytest
from google.protobuf import json_format
from PIL import Image

from tests.support.builders.parts import CONTEXT_TOKENS
from tests.support.pictures import data_url, photo, saved
from tests.support.reference import reference_for
from tests.support.stack import WORKERS, refused, running_stack, serve, wait_for_workers
from triptych import AsyncClient, TriptychError, message
from triptych import v1 as pb
from triptych.media.image.decoding import load_image

HELLO = [message("user", "Hello")]


async def test_the_documented_request(stack):
    image = {"data": data_url(photo()).partition(",")[2]}
    document = {
        "messages": [{"role": "ROLE_USER", "parts": [{"image": image}, {"text": "Hi"}]}],
        "sampling": {"max_tokens": 16, "temperature": 0},
    }
    call = stack.stub("gateway").Generate(json_format.ParseDict(document, pb.GenerateRequest()))
    *stream, last = [response async for response in call]
    assert [token.index for each in stream for token in each.tokens] == list(range(16))
    assert len(stream[0].tokens) == 1
    assert (last.finish_reason, last.usage.completion_tokens) == (pb.FINISH_REASON_LENGTH, 16)
    stages = ("prepare", "encode", "prefill", "decode")
    assert all(getattr(last.timings, f"{stage}_seconds") > 0 for stage in stages)
    assert stream[0].request_id == last.request_id != ""


async def test_a_seed_fixes_the_answer_whatever_the_batch(stack):
    async def sample(seed):
        options = {"temperature": 1.2, "top_k": 40, "top_p": 0.95, "max_tokens": 24}
        return (await stack.client.generate(HELLO, seed=seed, min_tokens=24, **options)).token_ids

    alone = await sample(-3)
    same, *others = await asyncio.gather(*map(sample, [-3, 0, 1, None, None]))
    assert same == alone
    assert len({tuple(each) for each in [alone, *others]}) == 5


async def test_one_token_never_reaches_decode(stack):
    steps = stack.decode.describe().load.batches
    answer = await stack.client.generate("Hi", images=[photo()], max_tokens=1, min_tokens=1)
    assert (len(answer.token_ids), answer.finish_reason) == (1, "length")
    assert stack.decode.describe().load.batches == steps


@pytest.mark.parametrize("index", [0, 5])
async def test_end_of_text(stack, tmp_path, index):
    plain = await stack.client.generate(HELLO, temperature=0, max_tokens=12)
    eos = plain.token_ids[index]
    model = shutil.copytree(stack.model, tmp_path / "model")
    config = model / "generation_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token_id": [eos]}))
    async with running_stack(str(model)) as ending:
        options = {"temperature": 0, "max_tokens": 12}
        stopped = await ending.client.generate(HELLO, **options)
        ignored = await ending.client.generate(HELLO, ignore_eos=True, **options)
        longer = await ending.client.generate(HELLO, min_tokens=index + 1, **options)
        await ending.assert_nothing_held()
    assert (stopped.token_ids[-1], stopped.finish_reason) == (eos, "stop")
    assert (ignored.token_ids, ignored.finish_reason) == (plain.token_ids, "length")
    reference_for(str(model)).assert_parity(stopped, HELLO, 12)
    reference_for(str(model)).assert_parity(longer, HELLO, 12, min_new_tokens=index + 1)


async def test_an_answer_may_fill_the_context(stack):
    answer = await stack.client.generate("x" * 990, ignore_eos=True)
    assert answer.usage.prompt_tokens + answer.usage.completion_tokens == CONTEXT_TOKENS


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"images": [b""]}, "image 1: it has no bytes"),
        ({"images": [photo(), b"<html>"]}, "image 2: it is not an image"),
        ({"images": [saved(photo(), "JPEG")[:1500]]}, "truncated"),
        ({"images": [Image.new("1", (12000, 12000))]}, "--max-image-pixels"),
        ({"images": [bytes(32 * 2**20 + 1)]}, "--max-image-bytes"),
        ({"images": [photo()] * 33}, "--max-images"),
        ({"images": [photo(size=(4000, 1))]}, "aspect ratio"),
        ({"images": [photo(size=(560, 560))] * 3}, "with its images expanded"),
        ({"images": ["file:///cat.png"]}, "--allowed-media-path"),
        ({"images": ["data:image/png;base64,***"]}, "base64"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": CONTEXT_TOKENS}, "leave only"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("inf")}, "temperature"),
        ({"top_p": -0.1}, "top_p"),
        ({"top_k": -2}, "top_k"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"min_p": 1.1}, "min_p"),
        ({"presence_penalty": float("nan")}, "presence_penalty"),
        ({"frequency_penalty": 3}, "frequency_penalty"),
        ({"logit_bias": {5: 101}}, "logit_bias"),
        ({"logit_bias": {10**6: 1}}, "past the vocabulary"),
        ({"stop_token_ids": [1] * 4097}, "--max-listed-tokens"),
        ({"logprobs": 21}, "--max-logprobs"),
        ({"stop": ["a"] * 65}, "--max-stop-strings"),
        ({"stop": "a" * 1001}, "--max-stop-characters"),
        ({"n": 0}, "--max-choices"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_bad_input_fails_alone(stack, options, cause):
    bad, good = await asyncio.gather(
        stack.client.generate("Hi", **options),
        stack.client.generate(HELLO, temperature=0, max_tokens=8),
        return_exceptions=True,
    )
    assert bad.code == "INVALID_ARGUMENT"
    assert cause in str(bad)
    reference_for(stack.model).assert_parity(good, HELLO, 8)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "messages is empty"),
        ([pb.Message(parts=[pb.Part(text="Hi")])], "role"),
        ([pb.Message(role=pb.ROLE_USER)], "needs parts"),
        ([pb.Message(role=pb.ROLE_USER, parts=[pb.Part()])], "needs parts"),
        ([message("user", "x" * 10**7)], "cannot fit"),
    ],
)
async def test_bad_conversations(stack, messages, cause):
    with refused("INVALID_ARGUMENT", cause):
        await stack.stub("gateway").Generate(pb.GenerateRequest(messages=messages)).read()


@pytest.mark.parametrize("size", [(1, 1), (22, 3)])
async def test_tiny_images_are_answered(stack, size):
    messages = [message("user", "What?", [photo(size=size)])]
    answer = await stack.client.generate(messages, temperature=0, max_tokens=8)
    reference_for(stack.model).assert_parity(answer, messages, 8)


async def test_the_gateway_can_read_every_image_at_low_detail(stack):
    picture, workers = photo(size=(600, 600)), {role: getattr(stack, role) for role in WORKERS}
    low = await stack.client.generate("Hi", images=[picture], detail="low", max_tokens=1)
    async with running_stack(stack.model, running=workers, image_detail="low") as frugal:
        answer = await frugal.client.generate("Hi", images=[picture], max_tokens=1)
    assert answer.usage.prompt_tokens == low.usage.prompt_tokens < 400


async def test_a_5_mib_png_passes_every_hop(stack):
    data = saved(Image.effect_noise((1400, 1400), 80).convert("RGB"), compress_level=0)
    assert len(data) > 5 * 2**20
    answer = await stack.client.generate("What?", images=[data], max_tokens=2, min_tokens=2)
    assert answer.usage.prompt_tokens > 400


async def test_the_largest_image_that_the_limits_allow_is_served(stack):
    picture = saved(Image.new("1", (8192, 8192)))
    assert (
        await stack.client.generate("Hi", images=[picture], max_tokens=1)
    ).usage.prompt_tokens > 400


async def test_decoding_an_image_holds_up_no_text(stack, monkeypatch):
    resume, images = threading.Event(), [photo()] * 16

    def slowly(*arguments, original=load_image):
        resume.wait()
        return original(*arguments)

    monkeypatch.setattr("triptych.multimodal.image.load_image", slowly)
    waiting = asyncio.create_task(stack.client.generate("Hi", images=images, max_tokens=1))
    try:
        await asyncio.sleep(0.2)
        assert (await stack.client.generate("Hi", max_tokens=1)).token_ids
    finally:
        resume.set()
    assert (await waiting).token_ids


async def test_small_pools_say_so_at_start_and_refuse_what_they_cannot_hold(stack, caplog):
    options = {"decode": {"kv_pool_tokens": 128}, "embedding_pool_tokens": 8}
    async with running_stack(stack.model, **options) as small:
        with pytest.raises(TriptychError, match="context of 128"):
            await small.client.generate("x" * 200)
        with pytest.raises(TriptychError, match="--embedding-pool-tokens"):
            await small.client.generate("Hi", images=[photo()])
        for flag in ("--embedding-pool-tokens", "--kv-pool-tokens"):
            assert f"takes 400 and would be refused; raise its {flag}" in caplog.text
        await small.assert_nothing_held()


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"block_size": 32}, "block size 16, not 32"), ({"dtype": "bfloat16"}, "dtype")],
)
async def test_workers_that_differ_are_not_paired(stack, options, cause):
    async with running_stack(stack.model, decode=options) as mixed:
        assert cause in (await mixed.client.status()).problem
        assert (await mixed.http.get("/health")).status_code == 503
        with pytest.raises(TriptychError, match=cause) as raised:
            await mixed.client.generate("Hi")
    assert raised.value.code == "UNAVAILABLE"


async def test_replicas_share_the_work_and_strangers_get_none(stack, tiny):
    async with (
        serve("decode", stack.model) as twin,
        serve("decode", tiny("qwen2_5_vl", 1)) as retrained,
        serve("decode", tiny("llava")) as stranger,
        serve(
            "gateway",
            stack.model,
            encoder_addresses=[],
            prefill_addresses=[stack.prefill.server.address],
            decode_addresses=[
                each.server.address for each in (stack.decode, twin, retrained, stranger)
            ],
        ) as gateway,
        AsyncClient(gateway.server.address) as client,
    ):
        await wait_for_workers(client, 5)
        for salt in "abcd":  # text needs no encoder
            answer = await client.generate(HELLO, temperature=0, max_tokens=5, cache_salt=salt)
            reference_for(stack.model).assert_parity(answer, HELLO, 5)
        steps = [each.describe().load.batches for each in (twin, retrained, stranger)]
        problems = {each.address: each.problem for each in (await client.status()).workers}
    assert steps == [8, 0, 0]
    assert Path(tiny("llava")).name in problems[stranger.server.address]
