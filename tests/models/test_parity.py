"""Greedy tokens equal transformers' own, for a tiny checkpoint of every family."""

import asyncio

import pytest
import torch

from tests.support.by_hand import ByHand
from tests.support.checkpoints import FAMILIES, VARIANTS
from tests.support.pictures import photo
from tests.support.reference import assert_same_tokens, reference_for
from tests.support.stack import eventually, paused, running_stack
from triptych import message
from triptych.engine.sequence import Sequence
from triptych.runner import executor

TOKENS = 32
CHUNK = 11
WIDE, TALL = photo("chelsea", (200, 90)), photo("rocket", (70, 180))
TWO_IMAGES = [message("user", "What differs?", [WIDE, TALL])]
# The block size is the engine's affair, so only some families try a second one.
STACKS = [(family, 16) for family in FAMILIES] + [
    (family, 256) for family in ("smolvlm", "llava_next", "qwen3_vl")
]
# The options under which the stock processor gives low detail, by the start of a family's name.
LOW_DETAIL = {
    "gemma4": {"max_soft_tokens": 70},
    "smolvlm": {"do_image_splitting": False},
    "idefics3": {"do_image_splitting": False},
    "llava": {},
    "qwen": {"size": {"shortest_edge": 56 * 56, "longest_edge": 512 * 512}},
    "paddleocr_vl": {"size": {"shortest_edge": 56 * 56, "longest_edge": 512 * 512}},
    "glm_ocr": {"size": {"shortest_edge": 2 * 56 * 56, "longest_edge": 2 * 512 * 512}},
    "internvl": {"crop_to_patches": False},
    "mistral3": {"size": {"longest_edge": 512}},
    "lighton_ocr": {"size": {"longest_edge": 512}},
    "deepseek_ocr2": {"crop_to_patches": False, "tile_size": 64},
}


@pytest.fixture(scope="module", params=STACKS, ids=str)
async def family_stack(request, tiny):
    family, block_size = request.param
    options = {"block_size": block_size, "prefill": {"max_batch_tokens": CHUNK}}
    async with running_stack(tiny(family), **options) as stack:
        stack.family = family
        yield stack
        await stack.assert_nothing_held()


async def check(stack, messages, tokens=TOKENS):
    answer = await stack.client.generate(messages, temperature=0, max_tokens=tokens)
    reference_for(stack.model).assert_parity(answer, messages, tokens)
    return answer


async def test_text_only(family_stack):
    await check(family_stack, [message("user", "Hello, 世界 🌍")])


async def test_two_images_with_a_chunk_edge_inside_one(family_stack, monkeypatch):
    edges, pack = [], executor.pack

    def recording_pack(chunks, *rest):
        for chunk in chunks:
            edges.append({chunk.end - 1, chunk.end} <= set(chunk.sequence.image_positions))
        return pack(chunks, *rest)

    monkeypatch.setattr(executor, "pack", recording_pack)
    await check(family_stack, TWO_IMAGES, tokens=64)
    # Where an image's tokens see each other, it must run in one chunk.
    assert any(edges) != (family_stack.family in ("gemma4_moe", "gemma4_unified"))


async def test_the_answer_depends_on_the_pixels(family_stack):
    """Or parity on a random model would prove nothing about the embeddings."""
    cat, cup = [
        await check(family_stack, [message("user", "What?", [photo(name)])])
        for name in ("chelsea", "coffee")
    ]
    assert cat.token_ids != cup.token_ids


async def test_several_turns_across_blocks(family_stack):
    conversation = [
        message("system", "Be brief. " * 20),
        message("user", "What is this?", [WIDE]),
        message("assistant", "A cat."),
        message("user", "And this?", [TALL]),
    ]
    answer = await check(family_stack, conversation)
    assert answer.usage.prompt_tokens > 256


async def test_eight_requests_at_once_share_batches(family_stack):
    stack = family_stack
    requests = [
        [message("user", "Tell me. " * (1 + 5 * at), [WIDE, TALL][: at % 3])] for at in range(8)
    ]
    before = stack.decode.describe().load.batches
    with paused(stack.decode.device.thread):
        answering = asyncio.gather(
            *(
                stack.client.generate(each, temperature=0, max_tokens=TOKENS, min_tokens=TOKENS)
                for each in requests
            )
        )
        await eventually(lambda: stack.decode.describe().load.active_requests == 8)
    answers = await answering
    assert stack.decode.describe().load.batches - before < 4 * TOKENS
    for answer, messages in zip(answers, requests, strict=True):
        reference_for(stack.model).assert_parity(answer, messages, TOKENS, min_new_tokens=TOKENS)


@pytest.mark.parametrize("variant", VARIANTS)
async def test_a_familys_other_language_models(tiny, variant):
    async with running_stack(tiny(variant), prefill={"max_batch_tokens": CHUNK}) as stack:
        await asyncio.gather(check(stack, TWO_IMAGES), check(stack, [message("user", "Hello")]))


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
async def test_dropping_the_mrope_delta_breaks_parity(tiny, family, monkeypatch):
    def without_delta(sequence, original=Sequence.__post_init__):
        original(sequence)
        assert sequence.rope_delta < 0
        sequence.rope_delta = 0

    async with running_stack(tiny(family)) as stack:
        await check(stack, TWO_IMAGES)
        monkeypatch.setattr(Sequence, "__post_init__", without_delta)
        with pytest.raises(AssertionError, match="differs"):
            await check(stack, TWO_IMAGES)


async def test_low_detail_is_one_tile(family_stack):
    stack, family = family_stack, family_stack.family
    picture = photo("coffee", (600, 500))
    messages = [message("user", "What?", [picture], detail="low")]
    reference, tiles = reference_for(stack.model), stack.encoder.describe().load.tiles_encoded
    answer = await stack.client.generate(messages, temperature=0, max_tokens=TOKENS)
    assert stack.encoder.describe().load.tiles_encoded == tiles + 1
    if family == "llava_next":
        assert_same_tokens(answer.token_ids, *overview_only(reference, messages))
        return
    [options] = (LOW_DETAIL[name] for name in LOW_DETAIL if family.startswith(name))
    reference.assert_parity(answer, messages, TOKENS, options)


@torch.inference_mode()
def overview_only(reference, messages):
    """LLaVA-NeXT's answer from the first 16 rows of its full features, and the last: a newline."""
    inputs, model = reference.inputs(messages), reference.model
    [rows] = model.model.get_image_features(
        inputs["pixel_values"], inputs["image_sizes"], return_dict=True
    ).pooler_output
    [token_ids] = inputs["input_ids"]
    images = (token_ids == model.config.image_token_id).nonzero().flatten()
    text = model.get_input_embeddings()(token_ids)
    embeds = torch.cat([text[: images[0]], rows[:16], rows[-1:], text[images[-1] + 1 :]])
    nothing = torch.zeros(1, 0, dtype=torch.long)
    return reference.generate({"inputs_embeds": embeds[None], "input_ids": nothing}, TOKENS)


async def test_a_full_pool_preempts_and_answers_stay_exact(tiny):
    requests = [[message("user", f"Number {at}?", [WIDE])] for at in range(6)]
    async with running_stack(tiny("qwen3_vl"), decode={"kv_pool_tokens": 224}) as stack:
        answers = await asyncio.gather(
            *(
                stack.client.generate(each, temperature=0, max_tokens=120, min_tokens=120)
                for each in requests
            )
        )
        assert stack.decode.describe().load.preemptions > 0
        await stack.assert_nothing_held()
    for answer, messages in zip(answers, requests, strict=True):
        reference_for(stack.model).assert_parity(answer, messages, 120, min_new_tokens=120)


async def test_requests_wait_when_every_pool_holds_only_one(tiny):
    options = {"kv_pool_tokens": 128, "embedding_pool_tokens": 40}
    async with running_stack(tiny("qwen2_5_vl"), **options) as stack:
        await asyncio.gather(*(check(stack, TWO_IMAGES) for _ in range(5)))
        await stack.assert_nothing_held()


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 1, "seed": 7}], ids=str)
async def test_prefill_carries_on_from_an_answer_so_far(stack, sampling):
    whole = await stack.client.generate(TWO_IMAGES, max_tokens=20, min_tokens=20, **sampling)
    async with ByHand(stack, TWO_IMAGES, max_tokens=20, min_tokens=20, **sampling) as walk:
        request = await walk.prefill_request()
        request.generated_token_ids.extend(whole.token_ids[:9])
        assert await walk.decode(await walk.decode_request(request)) == whole.token_ids


async def test_a_generated_image_token_is_read_as_text(stack):
    image_token = stack.prefill.checkpoint.family.images.token_id
    async with ByHand(stack, TWO_IMAGES) as walk:
        request = await walk.prefill_request()
        early = await walk.decode_request(request)
        early.generated_token_ids[0] = image_token
        request.generated_token_ids.append(image_token)
        assert await walk.decode(early) == await walk.decode(await walk.decode_request(request))
