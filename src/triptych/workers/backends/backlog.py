"""Works out how much waits for prefill and for decode, from what either back end knows."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean

from triptych import v1 as pb
from triptych.runner.sampling.transcript import Transcript
from triptych.workers.rates import RecentRate

REMEMBERED_ANSWERS = 64
# A running answer counts for no more than this, or one long answer would look like a queue.
LOOK_AHEAD_TOKENS = 256


@dataclass(frozen=True)
class EngineLoad:
    """An engine's queues and counters, without the requests that another stage holds up."""

    waiting_prompt_tokens: float
    waiting_answers: float  # those that lack KV blocks or a place in the batch
    running_answers: int
    fullness: float  # of the batch or of the KV pool, whichever is fuller, from 0 to 1
    # Since the start.
    prompt_tokens: float
    prompt_seconds: float
    answer_tokens: float
    answer_seconds: float


class EngineBacklog:
    """The backlogs of one engine. Nobody knows how long an answer will be, so it estimates that."""

    def __init__(self) -> None:
        self._prefill_rate = RecentRate()
        self._decode_rate = RecentRate()
        self._answers: set[Transcript] = set()
        self._recent_lengths: deque[int] = deque(maxlen=REMEMBERED_ANSWERS)

    @contextmanager
    def answering(self, transcript: Transcript) -> Iterator[None]:
        """Wraps each decode call."""
        self._answers.add(transcript)
        try:
            yield
        finally:
            self._answers.remove(transcript)
            if transcript.generated > 1:  # or it never began here
                self._recent_lengths.append(transcript.generated)

    def measure(self, load: EngineLoad) -> list[pb.Backlog]:
        answer_tokens = self._typical_answer_tokens()
        # Running answers delay others in so far as they fill the worker.
        running_tokens = load.running_answers * min(answer_tokens, LOOK_AHEAD_TOKENS)
        return [
            pb.Backlog(
                stage=pb.STAGE_PREFILL,
                tokens=load.waiting_prompt_tokens,
                tokens_per_second=self._prefill_rate.update(
                    load.prompt_tokens, load.prompt_seconds
                ),
            ),
            pb.Backlog(
                stage=pb.STAGE_DECODE,
                tokens=load.waiting_answers * answer_tokens + running_tokens * load.fullness,
                tokens_per_second=self._decode_rate.update(load.answer_tokens, load.answer_seconds),
            ),
        ]

    def _typical_answer_tokens(self) -> float:
        """How many more tokens the answers in hand will have, on average. With none, it is 0."""
        usual = fmean(self._recent_lengths or [0])
        return fmean([_tokens_to_come(each, usual) for each in self._answers] or [0])


def _tokens_to_come(answer: Transcript, usual_length: float) -> float:
    """As many as answers usually have, or as it has had so far, within what its request allows."""
    sampling = answer.sampling
    fewest = sampling.max_tokens if sampling.ignore_eos else sampling.min_tokens
    guess = max(usual_length, answer.generated, fewest - answer.generated)
    return min(guess, sampling.max_tokens - answer.generated)
