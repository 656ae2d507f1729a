"""Decides how much of each draft the model would have written anyway.

No token is taken from a draft. The sampler draws each one as it would without speculation, from
the real transcript, and a draft only decides whether the logits for the one after are there too.
So every option of sampling holds, with no code for it here.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate

from torch import Tensor

from triptych.errors import TriptychError
from triptych.runner.plan import Chunk, SequenceData, StepResult
from triptych.runner.sampling.transcript import SampledToken, Token, Transcript
from triptych.runner.tensors import indices_on

Sample = Callable[[Tensor, list[Transcript]], list[SampledToken | TriptychError]]


def add_sample(
    sequence: SequenceData, drawn: SampledToken | TriptychError, result: StepResult[SequenceData]
) -> None:
    """Add a token to its transcript and to the step's result, or end the sequence with an error."""
    if sequence.has_ended:  # the pass was queued before that was known
        return
    output = drawn if isinstance(drawn, TriptychError) else sequence.transcript.append(*drawn)
    result.sampled.setdefault(sequence, []).append(output)
    if not isinstance(output, Token) or output.finish:
        sequence.has_ended = True


class DraftLogits:
    """A pass's logits: for each chunk that samples, a row, and one more for each drafted token."""

    def __init__(self, logits: Tensor, chunks: Sequence[Chunk[SequenceData]]) -> None:
        self._logits = logits
        self._chunks = [chunk for chunk in chunks if chunk.samples]
        self._first_rows = [0, *accumulate(1 + len(chunk.draft) for chunk in self._chunks)][:-1]

    def before_drafts(self) -> Tensor:
        """The rows that the pass would have given without them."""
        return self._rows(self._first_rows)

    def accept(self, result: StepResult[SequenceData], sample: Sample) -> None:
        """Once each sequence has its first token, draw more for as long as they match its draft."""
        rows = list(zip(self._chunks, self._first_rows, strict=True))
        place = 0
        while rows := [(chunk, row + 1) for chunk, row in rows if _is_accepted(chunk, place)]:
            sequences = [chunk.sequence for chunk, _ in rows]
            logits = self._rows([row for _, row in rows])
            samples = sample(logits, [each.transcript for each in sequences])
            for sequence, drawn in zip(sequences, samples, strict=True):
                add_sample(sequence, drawn, result)
            place += 1

    def _rows(self, rows: list[int]) -> Tensor:
        if len(rows) == 1:  # no row is read twice, so the sampler may overwrite it
            return self._logits.narrow(0, rows[0], 1)
        return self._logits.index_select(0, indices_on(self._logits.device, rows))


def _is_accepted(chunk: Chunk[SequenceData], place: int) -> bool:
    if place >= len(chunk.draft) or chunk.sequence.has_ended:
        return False
    return chunk.sequence.transcript.token_ids[-1] == chunk.draft[place]
