"""How tokens are chosen, with every default filled in and every value checked."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from triptych.errors import ContextLengthExceeded, InvalidRequest


@dataclass(frozen=True)
class SamplingParams:
    """One request's sampling options, complete and checked.

    Its fields are those of the `Sampling` message, less those of `sampling.OTHER_FIELDS`.
    """

    max_tokens: int
    seed: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    min_tokens: int = 0
    ignore_eos: bool = False
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: int | None = None
    no_repeat_ngram_size: int = 0

    def __post_init__(self) -> None:
        # Written as what must hold, so that NaN fails too.
        for name, holds, rule in [
            ("max_tokens", self.max_tokens >= 1, "at least 1"),
            ("temperature", 0 <= self.temperature <= 100, "from 0 to 100"),
            ("top_p", 0 <= self.top_p <= 1, "from 0 to 1"),
            ("top_k", self.top_k >= -1, "positive, or 0 or -1 for no limit"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("min_tokens", 0 <= self.min_tokens <= self.max_tokens, "from 0 to max_tokens"),
            ("repetition_penalty", 0.01 <= self.repetition_penalty <= 100, "from 0.01 to 100"),
            ("presence_penalty", -2 <= self.presence_penalty <= 2, "from -2 to 2"),
            ("frequency_penalty", -2 <= self.frequency_penalty <= 2, "from -2 to 2"),
            ("logprobs", (self.logprobs or 0) >= 0, "at least 0"),
            ("no_repeat_ngram_size", self.no_repeat_ngram_size >= 0, "at least 0"),
        ]:
            if not holds:
                raise InvalidRequest(f"{name} must be {rule}, not {getattr(self, name)}")
        if not all(-100 <= bias <= 100 for bias in self.logit_bias.values()):
            raise InvalidRequest("each value in logit_bias must be from -100 to 100")

    @classmethod
    def resolve(
        cls, chosen: Mapping[str, Any], prompt_tokens: int, context_tokens: int
    ) -> "SamplingParams":
        """Complete the chosen values for a prompt, and check that the answer fits beside it."""
        space_left = context_tokens - prompt_tokens
        if space_left < 1:
            raise ContextLengthExceeded(
                f"the prompt has {prompt_tokens} tokens with its images expanded, which leaves no "
                f"room for an answer in the context of {context_tokens}",
                context_tokens,
                prompt_tokens,
            )
        defaults = {"max_tokens": space_left, "seed": secrets.randbits(63)}
        sampling = cls(**{**defaults, **chosen})
        if sampling.max_tokens > space_left:
            raise ContextLengthExceeded(
                f"max_tokens is {sampling.max_tokens}, but the prompt's {prompt_tokens} tokens "
                f"leave only {space_left} of the context of {context_tokens}",
                context_tokens,
                prompt_tokens,
                sampling.max_tokens,
            )
        return sampling
