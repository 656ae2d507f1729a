"""The interface that a back end implements."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Protocol

from triptych import v1 as pb
from triptych.engine.transcript import Finish, Token, Transcript
from triptych.errors import InvalidRequest
from triptych.models.checkpoint import Checkpoint
from triptych.prompts import check_prompt, check_token_ids, read_sampling
from triptych.sampling import Sampling

FINISH_REASONS = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    Finish.STOP: pb.FINISH_REASON_STOP,
    Finish.LENGTH: pb.FINISH_REASON_LENGTH,
}


@dataclass(frozen=True)
class Job:
    """A checked prompt, and an answer to it that is not complete yet."""

    prompt: pb.Prompt
    generated: list[int]
    sampling: Sampling
    checkpoint: Checkpoint

    @classmethod
    def read(
        cls, request: pb.PrefillRequest | pb.DecodeRequest, checkpoint: Checkpoint, context: int
    ) -> "Job":
        sampling = read_sampling(
            request.sampling, checkpoint, len(request.prompt.token_ids), context
        )
        check_prompt(request.prompt, checkpoint)
        generated = request.generated_token_ids
        if len(generated) >= sampling.max_tokens:
            raise InvalidRequest("generated_token_ids has already reached max_tokens")
        check_token_ids(generated, checkpoint.vocabulary_size)
        if not sampling.ignore_eos and checkpoint.eos_token_ids.intersection(generated):
            raise InvalidRequest("generated_token_ids has already ended with end-of-text")
        return cls(request.prompt, list(generated), sampling, checkpoint)

    def transcript(self) -> Transcript:
        prompt, eos = self.prompt.token_ids, self.checkpoint.eos_token_ids
        return Transcript([*prompt, *self.generated], len(prompt), self.sampling, eos)


def token_message(token: Token) -> pb.Token:
    return pb.Token(id=token.id, index=token.index, finish_reason=FINISH_REASONS[token.finish])


class Backend(Protocol):
    context_tokens: int

    def describe(self) -> pb.WorkerInfo:
        """The back end, its capabilities and its counters."""

    async def prefill(
        self,
        job: Job,
        segments: Sequence[pb.Segment],
        rendezvous: pb.Rendezvous | None,
        holder_id: str,
    ) -> pb.PrefillResponse:
        """`segments` fill the prompt's placeholders exactly and in order."""

    def decode(self, job: Job, handoff: pb.KvHandoff) -> AsyncGenerator[list[pb.Token]]:
        """The tokens after `job.generated`, up to one with a finish reason."""
