"""The plain data that the engine hands over for one step. It imports no torch."""

from array import array
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from triptych.errors import TriptychError
from triptych.runner.sampling.transcript import Token, Transcript

if TYPE_CHECKING:
    from triptych.models.weights.lora import LoraAdapter


class PromptReader(Protocol):
    """Something that takes the head's outputs after a prompt's last token, or after every one."""

    reads_every_token: bool  # so that no cached prefix can be used
    reads_logits: bool  # which are so wide that a step may hold only a few

    def take(self, outputs: Any, start: int) -> None:
        """Is given a row for each token that it reads of the chunk at `start`, perhaps twice."""


@dataclass(eq=False)
class SequenceData:
    """What a step reads of one sequence: its tokens, their positions, and where its KV lies.

    While it is in a step, only the executor adds to its transcript, and the engine may only
    lengthen its tables, and drop window blocks that the step does not read.
    """

    transcript: Transcript
    prompt_positions: list[list[int]]  # [axes][prompt tokens]
    _: KW_ONLY
    adapter: "LoraAdapter | None" = None  # if it changes the language model
    reader: PromptReader | None = None
    # Prompt positions that hold images, ascending, and the embedding row of each.
    image_positions: list[int] = field(default_factory=list)
    image_rows: list[int] = field(default_factory=list)
    image_spans: list[range] = field(default_factory=list)  # each run of those, cached or not
    block_table: list[int] = field(default_factory=list)
    # The row of each lane of each window block that it holds, by the block's number.
    window_table: dict[int, list[int]] = field(default_factory=dict)
    # An array, since every step sends a hundred of these for each sequence.
    state_rows: "array[int]" = field(default_factory=lambda: array("q"))
    # Each block's contents while preempted, which only the executor reads.
    swapped: list[Any] | None = None
    has_ended: bool = False  # the executor then skips whatever was planned for it
    # Names it in a record that must not keep it in memory. `replace` gives a copy a new one.
    number: int = field(default_factory=count().__next__, init=False)

    def __post_init__(self) -> None:
        # Under M-RoPE an image takes fewer positions than tokens, and the answer follows on from
        # the last position used.
        last_position = max(map(max, self.prompt_positions))
        self.rope_delta = last_position + 1 - self.transcript.prompt_length

    def __len__(self) -> int:
        return len(self.transcript.token_ids)

    def positions(self, axis: int, start: int, end: int) -> list[int]:
        """The rotary positions of tokens `start` to `end`, along one axis."""
        in_prompt = self.prompt_positions[axis][start:end]
        in_answer = range(start + len(in_prompt) + self.rope_delta, end + self.rope_delta)
        return [*in_prompt, *in_answer]


# The engine's sequences carry its own state as well, and come back to it as they went in.
AnySequence = TypeVar("AnySequence", bound=SequenceData)


@dataclass(slots=True)
class Chunk(Generic[AnySequence]):
    """Tokens `start` to `end` of a sequence, which go through the model in one step.

    An answer's chunk is its newest token, which the step before may still be drawing, and then any
    draft.
    """

    sequence: AnySequence
    start: int
    end: int
    samples: bool = True  # it reaches the sequence's end, so the next token is drawn after it
    # The rows of a snapshot to copy its recurrent state from first, and to copy it to afterwards.
    restore_from: Sequence[int] = ()
    save_to: Sequence[int] = ()
    draft: Sequence[int] = ()  # its last tokens, which are guesses, and not in the transcript

    @property
    def read_tokens(self) -> int:
        """How many of its last tokens go to its sequence's reader."""
        if not (reader := self.sequence.reader):
            return 0
        return self.end - self.start if reader.reads_every_token else int(self.samples)

    @property
    def can_run_twice(self) -> bool:
        """Keys and values would be stored twice alike, but a recurrent state would move on."""
        return not self.sequence.state_rows or self.start == 0 or bool(self.restore_from)


@dataclass
class SwapOut(Generic[AnySequence]):
    """A preempted sequence's blocks, to be saved in host memory before anything overwrites them."""

    sequence: AnySequence
    blocks: list[int]
    keys: list[bytes]  # the prefix cache's names for the first of them, which others may share


@dataclass
class SwapIn(Generic[AnySequence]):
    """A preempted sequence that has blocks again, to be filled from host memory."""

    sequence: AnySequence
    blocks: list[int]
    cached_blocks: int  # the first of them came from the prefix cache, and must not be written


@dataclass
class Plan(Generic[AnySequence]):
    """One step's work, to be done in the order of its fields."""

    swap_out: list[SwapOut[AnySequence]] = field(default_factory=list)
    swap_in: list[SwapIn[AnySequence]] = field(default_factory=list)
    chunks: list[Chunk[AnySequence]] = field(default_factory=list)
    answers: int = 0  # how many of the chunks are of answers
    has_drafts: bool = False

    @property
    def is_empty(self) -> bool:
        return not (self.chunks or self.swap_out or self.swap_in)

    @property
    def sequences(self) -> set[AnySequence]:
        return {
            work.sequence for kind in (self.swap_out, self.swap_in, self.chunks) for work in kind
        }


@dataclass
class StepResult(Generic[AnySequence]):
    """What a step gives back: each sequence's new tokens, or why it has none."""

    # One for each accepted token of a draft, and one more. Only the last may be an error.
    sampled: dict[AnySequence, list[Token | TriptychError]] = field(default_factory=dict)
    # The sequences whose part of the plan raised, each with the error's text. Their KV is spoilt.
    failed: dict[AnySequence, str] = field(default_factory=dict)
    # Those that shared a pass that raised, and could not run again. Another worker can resume them.
    interrupted: list[AnySequence] = field(default_factory=list)
    seconds: float = 0.0  # in the forward pass and in sampling


class StepExecutor(Protocol):
    """The engine's whole view of a device: something that carries out plans, in order."""

    def start(self, plan: Plan[Any]) -> None:
        """Queue a plan behind those that were started before it."""

    async def finish(self) -> StepResult[Any]:
        """Wait until the device is done with the oldest plan.

        Raises only if the device can no longer be used, as a GPU after some errors.
        """
