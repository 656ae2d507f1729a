"""A request's whole way: prepare, encode, prefill, decode, stream.

Nothing here knows of failures. `Recovery` runs the stages again when a worker is lost.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap
from typing import cast
from weakref import WeakSet

from triptych import v1 as pb
from triptych.errors import TriptychError
from triptych.rpc.admission import Reservation
from triptych.rpc.tasks import BackgroundTasks, all_of
from triptych.settings import Limits
from triptych_gateway.callers.quotas import TokenBucket
from triptych_gateway.fleet.worker_client import WorkerClient
from triptych_gateway.metrics import GatewayMetrics
from triptych_gateway.outputs.answer import AnswerStream
from triptych_gateway.outputs.answer_parser import AnswerParser
from triptych_gateway.outputs.confidence import FieldConfidence
from triptych_gateway.outputs.detokenizer import Detokenizer, TextDecoder
from triptych_gateway.outputs.loops import LoopDetector
from triptych_gateway.outputs.outbox import Outbox, Send
from triptych_gateway.outputs.schema_check import AnswerChecks
from triptych_gateway.progress import ProgressBoard
from triptych_gateway.request.attempt import ActiveRequest, Attempt
from triptych_gateway.request.decode import decode, decode_from_cache
from triptych_gateway.request.encode import Encoding
from triptych_gateway.request.generation import GenerationRequest, PreparedRequest
from triptych_gateway.request.handoff import Handoff
from triptych_gateway.request.prefill import pool, prefill
from triptych_gateway.request.prompt_window import PromptWindow
from triptych_gateway.request.queues import RequestQueues
from triptych_gateway.request.recovery.retries import Recovery
from triptych_gateway.request.shortcuts import (
    find_cached_conversation,
    find_cached_sibling,
    find_uncached_images,
)
from triptych_gateway.request.stats import Fingerprint, RequestStats

Stages = Callable[[Attempt], Awaitable[None]]


@dataclass(frozen=True)
class Call:
    """All that a client has asked for at once: most often one prompt."""

    requests: Sequence[GenerationRequest]
    prepare: Callable[[GenerationRequest, Reservation], Awaitable[PreparedRequest]]
    bucket: TokenBucket
    pooled: dict[int, Sequence[float]] = field(default_factory=dict)  # by request, as they come


@dataclass(frozen=True)
class Pipeline:
    """The way from a request to its streamed answers, with the parts that all requests share."""

    system_fingerprint: Fingerprint
    queues: RequestQueues
    recovery: Recovery
    detokenizer: Detokenizer
    metrics: GatewayMetrics
    progress: ProgressBoard
    tasks: BackgroundTasks
    limits: Limits
    outboxes: WeakSet[Outbox] = field(default_factory=WeakSet)

    def run(self, call: Call) -> AsyncGenerator[pb.GenerateResponse]:
        """Streams the answers, numbered on from prompt to prompt. Closing it stops the work."""
        self.outboxes.add(outbox := Outbox())
        return outbox.relay(partial(self._serve_all, call))

    async def _serve_all(self, call: Call, send: Send) -> None:
        window = PromptWindow(self.queues.most_tokens)

        async def serve(index: int, request: GenerationRequest) -> None:
            def send_numbered(response: pb.GenerateResponse) -> None:
                response.choice_index += index * request.n
                send(response)

            stages = _run_stages if request.task == "generate" else partial(_pool, call, index)
            try:
                await self._serve(request, call, window, stages, send_numbered if index else send)
            except TriptychError as error:
                error.args = (f"{request.label}: {error}",) if request.label else error.args
                raise

        if len(call.requests) == 1:
            await serve(0, call.requests[0])
        else:
            await all_of(starmap(serve, enumerate(call.requests)))

    async def _serve(
        self,
        request: GenerationRequest,
        call: Call,
        window: PromptWindow,
        stages: Stages,
        send: Send,
    ) -> None:
        with ExitStack() as held:
            async with window.preparing:
                stats = RequestStats(self.metrics, send, self.system_fingerprint, call.bucket)
                held.enter_context(stats.request(request))
                held.enter_context(self.progress.showing(request.progress_id, stats.current_stage))
                memory = held.enter_context(self.queues.memory.reserve())
                with stats.stage("prepare"):
                    prepared = await call.prepare(request, memory)
                stats.record_prepared(prepared)
                await window.enter(len(prepared.prompt.token_ids), held)
            answers = self._open_answers(request, prepared, stats)
            admission = held.enter_context(self.queues.admit(prepared))
            if window.entered == 1:  # again, since a burst all passed before any was counted
                call.bucket.check()
            stats.record_admitted()
            await self.queues.starts.wait_for_turn(prepared, admission.turn)
            active = ActiveRequest(prepared, answers, stats, admission, self.tasks)
            await self.recovery.run(active, stages)

    def _open_answers(
        self, request: GenerationRequest, prepared: PreparedRequest, stats: RequestStats
    ) -> list[AnswerStream]:
        plan, detokenizer = prepared.parsing, self.detokenizer
        call_schemas = plan.strict_schemas if plan else None
        wanted = request.sampling.format
        checks = AnswerChecks(
            "{}" if wanted.json_object else wanted.json_schema, call_schemas or {}, self.limits
        )

        def plain_text() -> TextDecoder:
            if prepared.samplings[0].HasField("format"):
                return detokenizer.exact_stream()
            if request.raw_prompt:
                return detokenizer.exact_stream(prepared.skipped_token_ids)
            return detokenizer.stream(prepared.skipped_token_ids)

        def text() -> TextDecoder:
            if plan:
                return AnswerParser(plan, detokenizer, plain_text, stats.count_reasoning_token)
            return plain_text()

        def loops() -> LoopDetector | None:
            wanted, longest = request.repetition_detection, prepared.samplings[0].max_tokens
            return LoopDetector(wanted, longest) if wanted.max_pattern_size else None

        def confidence() -> FieldConfidence | None:
            new_grammar = prepared.new_grammar
            return FieldConfidence(request.sampling, new_grammar) if new_grammar else None

        stops, send = request.stop_strings, stats.send
        return [
            AnswerStream(at, each, stops, detokenizer, text(), send, checks, loops(), confidence())
            for at, each in enumerate(prepared.samplings)
        ]


async def _run_stages(attempt: Attempt) -> None:
    if worker := await find_cached_conversation(attempt):
        await all_of(_answer_from_cache(attempt, answer, worker) for answer in attempt.answers)
        return
    worker = attempt.placement.choose_prefill()
    images = await find_uncached_images(attempt, worker)
    with Encoding(attempt, worker, images) as encoding:
        answering = [_answer(attempt, answer, encoding, worker) for answer in attempt.answers]
        await all_of([encoding.run(), *answering])


async def _pool(call: Call, index: int, attempt: Attempt) -> None:
    """Its one answer has no tokens, and only reports the usage."""
    worker = attempt.placement.choose_prefill()
    images = await find_uncached_images(attempt, worker)
    with Encoding(attempt, worker, images) as encoding:
        _, values = await all_of([encoding.run(), pool(attempt, encoding, worker)])
    call.pooled[index] = cast(Sequence[float], values)
    attempt.answers[0].finish_reason = pb.FINISH_REASON_STOP
    await attempt.answers[0].end()


async def _answer_from_cache(attempt: Attempt, answer: AnswerStream, worker: WorkerClient) -> None:
    async with attempt.turns.take(answer):
        await decode_from_cache(attempt, answer, worker)


async def _answer(
    attempt: Attempt, answer: AnswerStream, encoding: Encoding, prefill_worker: WorkerClient
) -> None:
    async with attempt.turns.take(answer):
        if worker := await find_cached_sibling(attempt):
            encoding.forgo_read()
            await decode_from_cache(attempt, answer, worker)
            return
        await encoding.has_tickets.wait()
        with Handoff(attempt, prefill_worker) as handoff:
            if handoff.rendezvous:  # a failure cancels the other side, which would wait for minutes
                decoding = decode(attempt, answer, handoff)
                await all_of([decoding, prefill(attempt, answer, encoding, handoff)])
            else:
                await prefill(attempt, answer, encoding, handoff)
                if not answer.finish_reason:
                    await decode(attempt, answer, handoff)
        await answer.end()
