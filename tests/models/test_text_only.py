"""Language models without a tower."""

import asyncio

import pytest

from tests.support.adapters import lora_modules, save_language_adapter
from tests.support.checkpoints import TEXT_ONLY
from tests.support.pictures import photo
from tests.support.reference import reference_for
from tests.support.stack import running_stack, serve
from triptych import TriptychError, message
from triptych.errors import StartupError

CHATS = [
    [message("user", "Hi")],
    [message("system", "Be brief."), message("user", "Tell me of the sea. " * 9)],
]


async def assert_answers(stack, reference, **options):
    answers = await asyncio.gather(
        *(
            stack.client.generate(each, temperature=0, max_tokens=16, logprobs=2, **options)
            for each in CHATS
        )
    )
    for answer, chat in zip(answers, CHATS, strict=True):
        reference.assert_parity(answer, chat, 16)
        reference.assert_logprobs(answer, chat, 2)


@pytest.mark.parametrize("family", TEXT_ONLY)
async def test_parity_with_no_encoder(tiny, tmp_path, family):
    adapter = save_language_adapter(tiny(family), tmp_path)
    options = {"max_batch_tokens": 48, "lora_modules": lora_modules({"tuned": adapter})}
    async with running_stack(tiny(family), topology="p+d", **options) as stack:
        assert (await stack.http.get("/health")).is_success
        await assert_answers(stack, reference_for(stack.model))
        await assert_answers(stack, adapter.reference, model="tuned")
        await stack.assert_nothing_held()


async def test_an_image_is_refused_and_so_is_an_encoder(tiny):
    async with running_stack(tiny("llama"), topology="pd") as stack:
        with pytest.raises(TriptychError, match="no tower") as raised:
            await stack.client.generate("What?", images=[photo()])
        assert raised.value.code == "INVALID_ARGUMENT"
    with pytest.raises(StartupError, match="has no tower, so it needs no encoder"):
        async with serve("encoder", tiny("llama")):
            pass
