"""Reads the load of our own engine."""

from triptych.engine.engine import Engine
from triptych.engine.sequence import ALL_TOKENS, Sequence, SequenceState
from triptych.memory.allocator import Allocator
from triptych.workers.backends.backlog import EngineLoad


def engine_load(engine: Engine, blocks: Allocator, batch_size: int, handoffs: int) -> EngineLoad:
    """`handoffs` counts the finished prompts that keep their blocks until decode takes them."""
    scheduler = engine.scheduler
    reading = [each for each in scheduler.admitted if _is_being_read(each)]
    answers = sum(not each.prefill_only for each in scheduler.admitted)
    queued_prompts = [each for each in scheduler.waiting if each.prefill_only]
    queued_answers = len(scheduler.waiting) - len(queued_prompts) + len(scheduler.handed_over)

    # A queued prompt waits for whoever has the blocks: other prompts, an encoder, or decode.
    holders = max(1, len(scheduler.admitted) + handoffs)
    behind_prompts, behind_answers = len(reading) / holders, answers / holders
    unread_tokens = sum(each.length - each.computed for each in reading)
    return EngineLoad(
        waiting_prompt_tokens=unread_tokens + sum(map(len, queued_prompts)) * behind_prompts,
        waiting_answers=queued_answers + len(queued_prompts) * behind_answers,
        running_answers=answers,
        fullness=max(answers / batch_size, blocks.used / blocks.capacity * behind_answers),
        prompt_tokens=engine.prompt_tokens,
        prompt_seconds=engine.prompt_seconds,
        answer_tokens=engine.answer_tokens,
        answer_seconds=engine.answer_seconds,
    )


def _is_being_read(sequence: Sequence) -> bool:
    """Whether it is an unfinished prompt that waits for no encoder."""
    has_inputs = sequence.loaded == ALL_TOKENS
    return sequence.prefill_only and has_inputs and sequence.state is not SequenceState.ENDED
