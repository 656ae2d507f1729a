"""The interface that a back end implements."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.models.checkpoint import Checkpoint
from triptych.models.prompt_check import check_prompt
from triptych.protocol.prompts import check_can_score, check_prompt_fits, check_token_ids
from triptych.protocol.sampling import complete_sampling, read_sampling
from triptych.runner.sampling.transcript import FinishReason, ReasoningBudget, Token, Transcript
from triptych.settings import Limits
from triptych.structured_output.compiling import grammar_spec
from triptych.structured_output.grammar import Grammar, GrammarSpec
from triptych.telemetry.requests import current_request

Divert = Callable[[int], None]  # takes a token id

FINISH_REASONS = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    FinishReason.STOP: pb.FINISH_REASON_STOP,
    FinishReason.LENGTH: pb.FINISH_REASON_LENGTH,
}


@dataclass(frozen=True)
class GenerationJob:
    """A checked prompt, and an answer to it that is not complete yet."""

    prompt: pb.Prompt
    generated: list[int]
    sampling: pb.Sampling  # with every default filled in
    transcript: Transcript  # grows as the back end generates
    prompt_tokens: list[Token] = field(default_factory=list)  # filled in, if `scores_prompt`

    @property
    def scores_prompt(self) -> bool:
        return self.sampling.HasField("prompt_logprobs") and not self.generated

    @classmethod
    async def read(
        cls,
        request: pb.PrefillRequest | pb.DecodeRequest,
        checkpoint: Checkpoint,
        context_tokens: int,
        limits: Limits,
    ) -> "GenerationJob":
        """Check a request and make its job, on a thread, since a grammar may be slow to compile."""

        def checked() -> GenerationJob:
            prompt, generated = request.prompt, request.generated_token_ids
            sampling = complete_sampling(
                request.sampling, checkpoint, len(prompt.token_ids), context_tokens, limits
            )
            check_prompt(prompt, checkpoint)
            check_can_score(prompt, sampling)
            if len(generated) >= sampling.max_tokens:
                raise InvalidRequest("generated_token_ids has already reached max_tokens")
            check_token_ids(generated, checkpoint.vocabulary_size)
            spec = grammar_spec(sampling, checkpoint, limits, request.request_id)
            job = cls.from_checked(prompt, list(generated), sampling, spec, checkpoint)
            if job.transcript.stop_token_ids.intersection(generated):
                raise InvalidRequest("generated_token_ids has already ended with a stop token")
            if job.transcript.grammar:
                job.transcript.grammar.allowed()  # raises on a fault in the format or the answer
            return job

        if checkpoint.pooling:
            raise InvalidRequest("this is a pooling model, which writes no answers; call Pool")
        current_request().caller_name = request.prompt.caller
        with current_request().work.running():
            return await asyncio.to_thread(checked)

    @classmethod
    def for_pooling(
        cls, prompt: pb.Prompt, checkpoint: Checkpoint, context_tokens: int
    ) -> "GenerationJob":
        """Its one token means nothing. Drawing it ends the job, and finds values that overflow."""
        if not checkpoint.pooling:
            raise InvalidRequest("this model generates; to pool it, give --runner pooling")
        check_prompt_fits(len(prompt.token_ids), context_tokens)
        check_prompt(prompt, checkpoint)
        sampling = pb.Sampling(max_tokens=1, seed=0, temperature=0)
        return cls.from_checked(prompt, [], sampling, None, checkpoint)

    @classmethod
    def from_checked(
        cls,
        prompt: pb.Prompt,
        generated: list[int],
        sampling: pb.Sampling,
        spec: GrammarSpec | None,
        checkpoint: Checkpoint,
    ) -> "GenerationJob":
        """Make a job from values that `read` has already checked."""
        grammar = Grammar(checkpoint.vocabulary, spec) if spec else None
        if grammar:
            grammar.consume(generated)
        transcript = Transcript(
            token_ids=[*prompt.token_ids, *generated],
            prompt_length=len(prompt.token_ids),
            sampling=read_sampling(sampling),
            eos_token_ids=checkpoint.eos_token_ids,
            grammar=grammar,
            reasoning_budget=_reasoning_budget(sampling),
        )
        return cls(prompt, generated, sampling, transcript)

    def close(self) -> None:
        """Free the memory of the job's format. Call this when its call ends."""
        if self.transcript.grammar:
            self.transcript.grammar.close()


def _reasoning_budget(sampling: pb.Sampling) -> ReasoningBudget | None:
    if not sampling.HasField("reasoning_budget"):
        return None
    budget = sampling.reasoning_budget
    start = budget.start_token_id if budget.HasField("start_token_id") else None
    return ReasoningBudget(budget.tokens, start, budget.end_token_id)


def token_message(token: Token) -> pb.Token:
    message = pb.Token(id=token.id, index=token.index, finish_reason=FINISH_REASONS[token.finish])
    if token.logprobs:
        own, *top = (pb.Logprob(id=token_id, logprob=value) for token_id, value in token.logprobs)
        message.MergeFrom(pb.Token(logprob=own, top_logprobs=top))
    return message


class Backend(Protocol):
    """The interface to whatever runs the language model, for both prefill and decode."""

    context_tokens: int

    def describe(self) -> pb.WorkerInfo:
        """The back end, its capabilities and its counters."""

    def backlogs(self) -> list[pb.Backlog]:
        """What waits for prefill alone, and for decode alone."""

    def match_prefix(self, prompt: pb.Prompt) -> int:
        """How many of a checked prompt's tokens need neither embeddings nor a hand-off."""

    async def clear_cache(self) -> None: ...

    async def prefill(
        self,
        job: GenerationJob,
        segments: Sequence[pb.Segment],
        rendezvous: pb.Rendezvous | None,
        holder_id: str,
    ) -> pb.PrefillResponse:
        """Read the prompt, and return the next token with the hand-off that decode needs.

        `segments` fill the prompt's placeholders in order, except for whole images left out.
        """

    async def pool(self, job: GenerationJob, segments: Sequence[pb.Segment]) -> pb.PoolResponse:
        """Read the prompt of a pooling model, with `segments` as in `prefill`."""

    def decode(
        self, job: GenerationJob, handoff: pb.KvHandoff, divert: Divert | None = None
    ) -> AsyncGenerator[pb.DecodeResponse]:
        """Yield the tokens after `job.generated`, up to one with a finish reason.

        With `divert`, yield only a first and a last message, and give it the tokens between them.
        """
