"""A prompt and its answer so far: all that the next token may depend on."""

from dataclasses import dataclass
from enum import Enum, auto

from triptych.sampling import Sampling


class Finish(Enum):
    STOP = auto()
    LENGTH = auto()


@dataclass(frozen=True)
class Token:
    id: int
    index: int
    finish: Finish | None


@dataclass(eq=False)
class Transcript:
    token_ids: list[int]  # the prompt, then the answer so far
    prompt_length: int
    sampling: Sampling
    eos_token_ids: frozenset[int]

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def generated(self) -> int:
        return len(self) - self.prompt_length

    def append(self, token_id: int) -> Token:
        self.token_ids.append(token_id)
        return Token(token_id, self.generated - 1, self.finish)

    @property
    def finish(self) -> Finish | None:
        """Why the answer so far is complete, if it is."""
        stops = self.generated > 0 and self.token_ids[-1] in self.eos_token_ids
        if stops and not self.sampling.ignore_eos:
            return Finish.STOP
        return Finish.LENGTH if self.generated >= self.sampling.max_tokens else None
