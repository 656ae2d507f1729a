"""Decides where a sequence's recurrent state is saved for later sequences to start from.

A state sums up all its tokens, so a prefix can be reused only where a copy was taken. A copy is as
large as the keys and values of a thousand tokens or more, so there are few.
"""

from triptych.engine.sequence import Sequence

# A template may end a prompt with tokens, such as an opening <think>, that it leaves out when that
# turn has become history.
GENERATION_PROMPT_TOKENS = 8
# An answer is saved after every block, or less often if a step would otherwise make more copies.
ANSWER_SNAPSHOTS_PER_STEP = 4


def prompt_snapshot_points(sequence: Sequence, matched_tokens: int, block_size: int) -> list[int]:
    """The places in a prompt where a later one is likely to part from it, in order.

    They are where this prompt parted from an earlier one, as after a system prompt; the end of its
    last image, for another question; and its own end, for the next turn.
    """
    places = [
        matched_tokens,
        *(image.stop for image in sequence.image_spans[-1:]),
        sequence.transcript.prompt_length - GENERATION_PROMPT_TOKENS,
    ]
    points = {place - place % block_size for place in places}
    return sorted(point for point in points if point > sequence.computed)


def is_snapshot_due(sequence: Sequence, end: int, block_size: int, batch_size: int) -> bool:
    """Whether to save the state after `end` tokens."""
    if end % block_size:
        return False
    if end < sequence.transcript.prompt_length:
        return end in sequence.snapshot_points
    return (end - sequence.answer_snapshot_at) * ANSWER_SNAPSHOTS_PER_STEP >= batch_size
