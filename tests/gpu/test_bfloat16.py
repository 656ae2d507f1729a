"""In bfloat16, a GPU's default, a stack is about as close to float32 as transformers is."""

import pytest
import torch
from transformers import AutoModelForImageTextToText

from tests.models.test_parity import CHUNK, TWO_IMAGES
from tests.support.checkpoints import FAMILIES
from tests.support.reference import reference_for
from tests.support.runners import DEVICE
from tests.support.stack import running_stack

TOKENS = 64
ERROR_RATIO = 2


def logprobs_of(model, inputs, token_ids):
    """The log-probabilities that `model` gives, at each step of that answer."""
    start = inputs["input_ids"].shape[1]
    output = model.generate(
        **inputs.to(model.device, model.dtype),
        do_sample=False,
        max_new_tokens=len(token_ids),
        eos_token_id=None,
        prefix_allowed_tokens_fn=lambda _, so_far: [token_ids[len(so_far) - start]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(output.logits).float().log_softmax(dim=1).cpu()


async def strays(stack):
    """From float32's log-probabilities: the stack's, and those of transformers in bfloat16."""
    answer = await stack.client.generate(
        TWO_IMAGES, temperature=0, max_tokens=TOKENS, ignore_eos=True, logprobs=5
    )
    best_ids = torch.tensor([[each.id for each in token.top_logprobs] for token in answer.tokens])
    ours = torch.tensor([[each.logprob for each in token.top_logprobs] for token in answer.tokens])

    reference = reference_for(stack.model)
    rounded = AutoModelForImageTextToText.from_pretrained(stack.model, dtype=torch.bfloat16)
    exact, theirs = (
        logprobs_of(model, reference.inputs(TWO_IMAGES), answer.token_ids).gather(1, best_ids)
        for model in (reference.model, rounded.to(DEVICE))
    )
    return (ours - exact).abs().mean(), (theirs - exact).abs().mean()


@pytest.mark.parametrize("family", FAMILIES)
async def test_logprobs_stray_at_most_twice_as_far_as_transformers_own(tiny, family):
    options = {"dtype": "bfloat16", "prefill": {"max_batch_tokens": CHUNK}}
    async with running_stack(tiny(family), **options) as stack:
        ours, transformers_own = await strays(stack)
    assert ours < ERROR_RATIO * transformers_own
