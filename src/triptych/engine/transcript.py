"""A prompt and its answer so far: all that the next token may depend on."""

from dataclasses import dataclass
from enum import Enum, auto

from triptych.engine.grammar import Grammar
from triptych.sampling import Sampling


class Finish(Enum):
    STOP = auto()
    LENGTH = auto()


# Token ids and their log probabilities: the chosen token's, then the likeliest tokens'.
Logprobs = list[tuple[int, float]]


@dataclass(frozen=True)
class Token:
    id: int
    index: int
    finish: Finish | None
    logprobs: Logprobs | None = None


@dataclass(eq=False)
class Transcript:
    token_ids: list[int]  # the prompt, then the answer so far
    prompt_length: int
    sampling: Sampling
    eos_token_ids: frozenset[int]
    grammar: Grammar | None = None

    def __post_init__(self) -> None:
        ends = frozenset() if self.sampling.ignore_eos else self.eos_token_ids
        self.stop_token_ids = self.sampling.stop_token_ids | ends

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def generated(self) -> int:
        return len(self) - self.prompt_length

    def append(self, token_id: int, logprobs: Logprobs | None = None) -> Token:
        self.token_ids.append(token_id)
        if self.grammar:
            self.grammar.consume([token_id])
        return Token(token_id, self.generated - 1, self.finish, logprobs)

    @property
    def finish(self) -> Finish | None:
        """Why the answer so far is complete, if it is."""
        if self.generated and self.token_ids[-1] in self.stop_token_ids:
            return Finish.STOP
        return Finish.LENGTH if self.generated >= self.sampling.max_tokens else None
