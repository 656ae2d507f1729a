"""A prompt and its answer so far: all that the next token may depend on."""

from array import array
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from triptych.protocol.sampling_params import SamplingParams
from triptych.structured_output.grammar import Grammar

OPENING_TOKENS = 4  # whitespace may come before the reasoning's delimiter, but later it is text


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


class ReasoningBudget(NamedTuple):
    """The message of that name, as plain data."""

    tokens: int
    start_token_id: int | None
    end_token_id: int


@dataclass(eq=False)
class Transcript:
    """A prompt, its answer so far and its sampling options: all that the sampler reads."""

    token_ids: list[int]  # the prompt, then the answer so far
    prompt_length: int
    sampling: SamplingParams
    eos_token_ids: frozenset[int]
    grammar: Grammar | None = None
    reasoning_budget: ReasoningBudget | None = None  # until the reasoning is known to be over

    def __post_init__(self) -> None:
        ends = frozenset() if self.sampling.ignore_eos else self.eos_token_ids
        self.stop_token_ids = self.sampling.stop_token_ids | ends
        self.biased_token_ids = array("q", self.sampling.logit_bias)
        self.biases = array("f", self.sampling.logit_bias.values())
        self._answer_text = ""  # a character for each token, so that C does the searching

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

    def repeating_tokens(self) -> set[int]:
        """Those that would complete an n-gram of `no_repeat_ngram_size` that the answer has."""
        new = self.token_ids[self.prompt_length + len(self._answer_text) :]
        answer = self._answer_text = self._answer_text + "".join(map(chr, new))
        shared = self.sampling.no_repeat_ngram_size - 1
        opening, found, at = answer[max(0, len(answer) - shared) :], set(), -1
        while answer and (at := answer.find(opening, at + 1, len(answer) - 1)) >= 0:
            found.add(ord(answer[at + shared]))
        return found

    def forced_token(self) -> int | None:
        """The token that ends the reasoning, once that has used up its budget."""
        budget = self.reasoning_budget
        if budget is None or self.generated < budget.tokens:
            return None
        answer = self.token_ids[self.prompt_length :]
        if budget.start_token_id is not None:
            if budget.start_token_id not in answer[:OPENING_TOKENS]:
                self.reasoning_budget = budget if len(answer) < OPENING_TOKENS else None
                return None
            answer = answer[answer.index(budget.start_token_id) + 1 :]
        if budget.end_token_id in answer:
            self.reasoning_budget = None
            return None
        return budget.end_token_id if len(answer) >= budget.tokens else None

    @property
    def finish(self) -> FinishReason | None:
        """Why the answer so far is complete, if it is."""
        if self.generated and self.token_ids[-1] in self.stop_token_ids:
            return FinishReason.STOP
        return FinishReason.LENGTH if self.generated >= self.sampling.max_tokens else None
