"""One request, as the engine sees it."""

import asyncio
import sys
from dataclasses import dataclass, field
from enum import Enum, auto

import torch

from triptych.engine.prefix import BlockKeys
from triptych.engine.transcript import Token, Transcript

EVERYTHING = sys.maxsize


class State(Enum):
    WAITING = auto()  # for blocks: new, or preempted
    LOADING = auto()  # has blocks, and its KV or its first embeddings are on their way
    RUNNING = auto()
    ENDED = auto()  # keeps its blocks until it is removed


@dataclass(eq=False)
class Sequence:
    transcript: Transcript
    prompt_positions: list[list[int]]  # [axes][prompt tokens]
    keys: BlockKeys
    prefill_only: bool = False  # ends after one token

    # Prompt positions that hold images, ascending, and their rows in the embedding pool.
    image_positions: list[int] = field(default_factory=list)
    image_rows: list[int] = field(default_factory=list)

    state: State = State.WAITING
    block_table: list[int] = field(default_factory=list)
    computed: int = 0  # tokens whose keys and values are in the blocks
    published: int = 0  # blocks that have been offered to the cache
    loaded: int = EVERYTHING  # tokens before the first whose embedding has not come yet
    swapped: torch.Tensor | None = None  # the blocks' contents while preempted
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    outputs: asyncio.Queue[Token | Exception] = field(default_factory=asyncio.Queue)

    def __post_init__(self) -> None:
        # Under M-RoPE an image takes fewer positions than tokens, and the answer follows on from
        # the last position used.
        self.rope_delta = max(map(max, self.prompt_positions)) + 1 - self.transcript.prompt_length

    def __len__(self) -> int:
        return len(self.transcript.token_ids)

    @property
    def is_answering(self) -> bool:
        return (
            len(self) - self.computed == 1 and self.loaded == EVERYTHING and not self.prefill_only
        )

    def fail(self, error: Exception) -> None:
        self.state = State.ENDED
        self.outputs.put_nowait(error)
        self.admitted.set()

    def positions(self, axis: int, start: int, end: int) -> list[int]:
        prompt = self.prompt_positions[axis][start:end]
        return [*prompt, *range(start + len(prompt) + self.rope_delta, end + self.rope_delta)]
