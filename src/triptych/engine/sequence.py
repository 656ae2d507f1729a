"""One request, as the engine sees it."""

import asyncio
from dataclasses import dataclass, field
from enum import Enum, auto

import torch

from triptych.sampling import Sampling


class Finish(Enum):
    STOP = auto()
    LENGTH = auto()


class State(Enum):
    WAITING = auto()  # for blocks: new, or preempted
    LOADING = auto()  # has blocks, and its embeddings or KV are on their way
    RUNNING = auto()
    ENDED = auto()  # keeps its blocks until it is removed


@dataclass(frozen=True)
class Token:
    id: int
    index: int
    finish: Finish | None


@dataclass(eq=False)
class Sequence:
    token_ids: list[int]  # the prompt, then the answer so far
    prompt_positions: list[list[int]]  # [axes][prompt tokens]
    sampling: Sampling
    eos_token_ids: frozenset[int]
    prefill_only: bool = False  # ends after one token

    # Prompt positions that hold images, ascending, and their rows in the embedding pool.
    image_positions: list[int] = field(default_factory=list)
    image_rows: list[int] = field(default_factory=list)

    state: State = State.WAITING
    block_table: list[int] = field(default_factory=list)
    computed: int = 0  # tokens whose keys and values are in the blocks
    swapped: torch.Tensor | None = None  # the blocks' contents while preempted
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    outputs: asyncio.Queue[Token | Exception] = field(default_factory=asyncio.Queue)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.prompt_positions[0])
        # Under M-RoPE an image takes fewer positions than tokens, and the answer follows on from
        # the last position used.
        self.rope_delta = max(map(max, self.prompt_positions)) + 1 - self.prompt_length

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def generated(self) -> int:
        return len(self) - self.prompt_length

    def positions(self, axis: int, start: int, end: int) -> list[int]:
        answer = range(max(start, self.prompt_length) + self.rope_delta, end + self.rope_delta)
        return [*self.prompt_positions[axis][start:end], *answer]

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
