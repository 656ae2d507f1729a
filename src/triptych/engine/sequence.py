"""One request, as the engine sees it."""

import asyncio
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from triptych.engine.drafts.drafter import Drafter
from triptych.protocol.block_keys import BlockKeys
from triptych.runner.plan import SequenceData
from triptych.runner.sampling.transcript import Token
from triptych.telemetry.work import WorkClock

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
    drafter: Drafter | None = None

    state: SequenceState = SequenceState.WAITING
    # These two count what is planned as done: a step in flight may still be making it so.
    length: int = field(init=False)
    computed: int = 0  # tokens whose keys and values are in the blocks
    # If its rows come ready-made, from prefill or from host memory, how many tokens they hold.
    stored_tokens: int | None = None
    cached_blocks: int = 0  # leading blocks that came from the prefix cache or were offered to it
    loaded: int = ALL_TOKENS  # tokens before the first whose embedding has not come yet
    passed_by: int = 0  # tokens of the later sequences that were admitted while it waited
    work: WorkClock = field(default_factory=WorkClock)
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    outputs: asyncio.Queue[Token | Exception] = field(default_factory=asyncio.Queue)
    # If set, it is given the id of each token but the last, in place of `outputs`.
    divert: Callable[[int], None] | None = None

    # For windowed layers, as numbers of window blocks.
    window_start: int = 0  # the first that it holds
    first_own_window_block: int = 0  # those before came from the prefix cache
    cached_window_end: int = 0  # those before came from the prefix cache or were offered to it

    # For recurrent layers.
    snapshot: list[int] = field(default_factory=list)  # the rows that its next chunk starts from
    snapshot_points: list[int] = field(default_factory=list)  # in its prompt
    answer_snapshot_at: int = 0
    answer_snapshot_key: bytes = b""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.length = len(self)
        longest = self.transcript.prompt_length + self.transcript.sampling.max_tokens
        self.final_length = self.length + 1 if self.prefill_only else longest

    @property
    def unread(self) -> int:
        return self.length - self.computed

    @property
    def is_answering(self) -> bool:
        """Whether its next step is a decode step, in which only its newest token runs."""
        has_one_left = self.length - self.computed == 1
        return has_one_left and self.loaded == ALL_TOKENS and not self.prefill_only

    @property
    def window_end(self) -> int:
        return self.window_start + len(self.window_table)

    def fail(self, error: Exception) -> None:
        """End the sequence, and wake whoever waits for its blocks or for its tokens."""
        self.state = SequenceState.ENDED
        self.outputs.put_nowait(error)
        self.admitted.set()
