"""The one-pass reference that most tests use gives what transformers' own decoding loop gives."""

import pytest

from tests.support.checkpoints import FAMILIES, VARIANTS
from tests.support.pictures import photo
from tests.support.reference import assert_same_tokens, reference_for
from triptych import message

QUESTION = [message("user", "What differs?", [photo("chelsea", (200, 90)), photo("rocket")])]
TOKENS = 48  # more than the tiny models' window


@pytest.mark.parametrize("family", [*FAMILIES, *VARIANTS])
def test_it_equals_generate(tiny, family):
    reference = reference_for(tiny(family))
    inputs = reference.inputs(QUESTION)
    options = {"min_new_tokens": TOKENS, "repetition_penalty": 1.3}
    token_ids, gaps = reference.generate(inputs, TOKENS, **options)
    along = reference.generate_along(token_ids, inputs, TOKENS, **options)
    assert along == (token_ids, pytest.approx(gaps, abs=1e-3))


def test_an_earlier_prompts_images_move_no_position(tiny):
    reference = reference_for(tiny("qwen3_vl"))
    text = reference.inputs([message("user", "Hello")])
    token_ids, _ = reference.generate(text, 8)
    reference.logits_along(token_ids, reference.inputs(QUESTION))
    assert reference.logits_along(token_ids, text).argmax(dim=1)[:-1].tolist() == token_ids


@pytest.mark.parametrize(
    "spoil",
    [
        lambda right: [right[0] ^ 1, *right[1:]],
        lambda right: [*right[:-1], right[-1] ^ 1],
        lambda right: right[:-1],
        lambda right: [*right, right[-1]],
    ],
    ids=["first token", "last token", "too short", "too long"],
)
@pytest.mark.parametrize("ending", ["limit", "end of text"])
def test_a_wrong_answer_fails(tiny, spoil, ending):
    reference = reference_for(tiny("qwen2_5_vl"))
    inputs = reference.inputs(QUESTION)
    right, _ = reference.generate(inputs, 6)
    options = (
        {"max_tokens": 6} if ending == "limit" else {"max_tokens": 9, "eos_token_id": right[-1]}
    )
    assert_same_tokens(right, *reference.generate_along(right, inputs, **options))
    wrong = spoil(right)
    with pytest.raises(AssertionError):
        assert_same_tokens(wrong, *reference.generate_along(wrong, inputs, **options))
