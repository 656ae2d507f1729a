"""One request, as the engine sees it."""

import asyncio
import sys
from dataclasses import dataclass, field
from enum import Enum, auto

from triptych.protocol.block_keys import BlockKeys
from triptych.runner.plan import SequenceData
from triptych.runner.sampling.transcript import Token

ALL_TOKENS = sys.maxsize


class SequenceState(Enum):
    """Where a sequence is in its life, from the queue to its last token."""

    WAITING = auto()  # for blocks: new, or preempted
    LOADING = auto()  # has blocks, and its KV or its first embeddings are on their way
    RUNNING = auto()
    ENDED = auto()  # keeps its blocks until it is removed


@dataclass(eq=False)
class Sequence(SequenceData):
    """One request's tokens and KV blocks, with the engine's record of its progress."""

    keys: BlockKeys
    prefill_only: bool = False  # ends after one token

    state: SequenceState = SequenceState.WAITING
    computed: int = 0  # tokens whose keys and values are in the blocks
    cached_blocks: int = 0  # leading blocks that came from the prefix cache or were offered to it
    loaded: int = ALL_TOKENS  # tokens before the first whose embedding has not come yet
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    outputs: asyncio.Queue[Token | Exception] = field(default_factory=asyncio.Queue)

    @property
    def is_answering(self) -> bool:
        """Whether its next step is a decode step, in which only its newest token runs."""
        return (
            len(self) - self.computed == 1 and self.loaded == ALL_TOKENS and not self.prefill_only
        )

    def fail(self, error: Exception) -> None:
        """End the sequence, and wake whoever waits for its blocks or for its tokens."""
        self.state = SequenceState.ENDED
        self.outputs.put_nowait(error)
        self.admitted.set()
