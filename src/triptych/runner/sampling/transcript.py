"""A prompt and its answer so far: all that the next token may depend on."""

from array import array
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from triptych.protocol.sampling_params import SamplingParams
from triptych.structured_output.grammar import Grammar


class FinishReason(Enum):
    """The reason that an answer ended: a stop token, or `max_tokens`."""

    STOP = auto()
    LENGTH = auto()


# Token ids and their log probabilities: the chosen token's, then the likeliest tokens'.
Logprobs = list[tuple[int, float]]


class SampledToken(NamedTuple):
    """The sampler's result for one sequence, before it joins the transcript."""

    token_id: int
    logprobs: Logprobs | None


@dataclass(slots=True)
class Token:
    """One token of an answer, as the engine delivers it."""

    id: int
    index: int  # in the answer, from 0
    finish: FinishReason | None
    logprobs: Logprobs | None = None


@dataclass(eq=False)
class Transcript:
    """A prompt, its answer so far and its sampling options: all that the sampler reads."""

    token_ids: list[int]  # the prompt, then the answer so far
    prompt_length: int
    sampling: SamplingParams
    eos_token_ids: frozenset[int]
    grammar: Grammar | None = None

    def __post_init__(self) -> None:
        ends = frozenset() if self.sampling.ignore_eos else self.eos_token_ids
        self.stop_token_ids = self.sampling.stop_token_ids | ends
        self.biased_token_ids = array("q", self.sampling.logit_bias)
        self.biases = array("f", self.sampling.logit_bias.values())

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def generated(self) -> int:
        return len(self.token_ids) - self.prompt_length

    def append(self, token_id: int, logprobs: Logprobs | None = None) -> Token:
        self.token_ids.append(token_id)
        if self.grammar:
            self.grammar.consume([token_id])
        index = len(self.token_ids) - self.prompt_length - 1
        may_end = token_id in self.stop_token_ids or index + 1 >= self.sampling.max_tokens
        return Token(token_id, index, self.finish if may_end else None, logprobs)

    @property
    def finish(self) -> FinishReason | None:
        """Why the answer so far is complete, if it is."""
        if self.generated and self.token_ids[-1] in self.stop_token_ids:
            return FinishReason.STOP
        return FinishReason.LENGTH if self.generated >= self.sampling.max_tokens else None
