"""The requests of a chaos run, each with the answer that it must get."""

import random
from dataclasses import dataclass

from tests.support.adapters import save_adapter, save_language_adapter
from tests.support.documents import slow_pdf
from tests.support.pictures import photo
from tests.support.reference import assert_same_tokens, reference_for
from triptych import message

SCHEMA = {"type": "array", "items": {"enum": ["猫", "a", 7]}, "minItems": 8, "maxItems": 12}
PHOTOS = ("astronaut", "chelsea", "coffee", "rocket")
CALLERS = ("alice", "bob")  # each is its own key
ADMIN_KEY = "admin"


@dataclass
class Case:
    messages: list
    options: dict
    token_ids: list
    gaps: list  # between the reference's two best logits, at each step

    @property
    def has_images(self):
        return any(part.HasField("image") for each in self.messages for part in each.parts)

    def is_answered_by(self, token_ids, complete):
        expected = self.token_ids if complete else self.token_ids[: len(token_ids)]
        try:
            assert_same_tokens(token_ids, expected, self.gaps)
        except AssertionError:
            return False
        return True


def save_adapters(model, folder, count):
    """One in four changes the tower too."""
    return {
        f"tune-{at}": (save_language_adapter if at % 4 else save_adapter)(
            model, folder / f"tune-{at}", seed=at
        )
        for at in range(count)
    }


async def make_cases(model, adapters, client, rng: random.Random, count):
    """Greedy answers come from transformers and peft. The rest are from before any fault."""
    references = {name: each.reference for name, each in adapters.items()}
    references[None], cases = reference_for(model), []
    for at in range(max(count, 2 * len(references))):
        name, reference = list(references.items())[at // 2 % len(references)]
        # Each prompt goes to two models, so that a cache which mixed them up would show.
        if at % 4 == 0:
            prompts = [_make_prompt(at + each, rng) for each in range(2)]
        messages = prompts[at % 2]
        options = {"max_tokens": rng.randint(1, 80), "model": name}
        if at % 2:
            expected = reference.generate(reference.inputs(messages), options["max_tokens"])
            options["temperature"] = 0
        else:
            options |= {"seed": at, "top_p": 0.95, "frequency_penalty": 0.5}
            options |= {"json_schema": SCHEMA} if at % 4 else {}
            token_ids = (await client.generate(messages, **options)).token_ids
            expected = token_ids, [1] * len(token_ids)
        cases.append(Case(messages, options, *expected))
    return cases


def _make_prompt(number, rng):
    sizes = [(rng.randint(40, 250), rng.randint(40, 250)) for _ in range(rng.randint(0, 2))]
    pictures = [photo(rng.choice(PHOTOS), size) for size in sizes]
    return [message("user", f"Case {number}. " * rng.randint(1, 12), pictures)]


async def make_slow_document(client):
    """It keeps a reader busy for long enough to be killed."""
    messages = [message("user", "Read it.", files=[slow_pdf(600)])]
    options = {"max_tokens": 8, "temperature": 0, "mm_processor_kwargs": {"max_pixels": 112 * 112}}
    token_ids = (await client.generate(messages, **options)).token_ids
    return Case(messages, options, token_ids, [1] * len(token_ids))
