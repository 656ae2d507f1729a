"""One request, as the engine sees it."""

import asyncio
import sys
from dataclasses import dataclass, field
from enum import Enum, auto

from triptych.protocol.block_keys import BlockKeys
from triptych.runner.plan import SequenceData
from triptych.runner.sampling.transcript import Token

EVERYTHING = sys.maxsize


class State(Enum):
    WAITING = auto()  # for blocks: new, or preempted
    LOADING = auto()  # has blocks, and its KV or its first embeddings are on their way
    RUNNING = auto()
    ENDED = auto()  # keeps its blocks until it is removed


@dataclass(eq=False)
class Sequence(SequenceData):
    keys: BlockKeys
    prefill_only: bool = False  # ends after one token

    state: State = State.WAITING
    computed: int = 0  # tokens whose keys and values are in the blocks
    published: int = 0  # blocks that have been offered to the cache
    loaded: int = EVERYTHING  # tokens before the first whose embedding has not come yet
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    outputs: asyncio.Queue[Token | Exception] = field(default_factory=asyncio.Queue)

    @property
    def is_answering(self) -> bool:
        return (
            len(self) - self.computed == 1 and self.loaded == EVERYTHING and not self.prefill_only
        )

    def fail(self, error: Exception) -> None:
        self.state = State.ENDED
        self.outputs.put_nowait(error)
        self.admitted.set()
