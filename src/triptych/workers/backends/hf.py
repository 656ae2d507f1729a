"""The transformers back end: our own engine, with the KV handed over by ticket."""

from collections import abc
from contextlib import AsyncExitStack
from functools import partial

from triptych import v1 as pb
from triptych.engine.drafts.costs import DraftCosts
from triptych.engine.drafts.drafter import Drafter
from triptych.engine.engine import Engine
from triptych.engine.prefix_cache import find_prefix
from triptych.engine.scheduler import BatchLimits
from triptych.engine.sequence import Sequence
from triptych.errors import CacheMiss, InvalidRequest, Mismatch
from triptych.memory.layout import CacheLayout
from triptych.memory.pool import Pool
from triptych.models.loading import load_language_model
from triptych.protocol.prompts import block_keys, prompt_digest
from triptych.protocol.ranges import positions_of
from triptych.runner.executor import DeviceExecutor
from triptych.runner.hf import ATTENTION
from triptych.runner.interface import Runner, RunnerInputs
from triptych.runner.prompt_readers import PooledOutputs, PromptLogprobs
from triptych.runner.sampling.transcript import Token
from triptych.settings import LanguageSettings
from triptych.telemetry.requests import current_request
from triptych.telemetry.tracing import span
from triptych.workers.backends.backlog import EngineBacklog
from triptych.workers.backends.draft_costs import draft_costs
from triptych.workers.backends.early_starts import EarlyStartBudget
from triptych.workers.backends.embeddings import EmbeddingInbox, needed_after
from triptych.workers.backends.hf_load import engine_load
from triptych.workers.backends.interface import Divert, GenerationJob, token_message
from triptych.workers.backends.kv_pool import KvPoolBuilder
from triptych.workers.backends.warm_up import warm_up_runner
from triptych.workers.worker import Worker

CPU_BATCH_TOKENS = 512
# Prompt tokens in a step that answers wait for. On a CPU these about double its time.
CPU_TOKENS_BESIDE_ANSWERS = 24
GPU_TOKENS_BESIDE_ANSWERS = 256


class HfBackend:
    """The back end that runs a transformers model on our own engine.

    Without an inbox for embeddings, it can only decode.
    """

    @classmethod
    async def load(
        cls, worker: Worker, settings: LanguageSettings, inbox: EmbeddingInbox | None = None
    ) -> "HfBackend":
        device, checkpoint = worker.device, worker.checkpoint
        layout = checkpoint.family.cache_layout(settings.block_size, device.dtype.itemsize)
        step_tokens = device.batch_tokens(on_cpu=CPU_BATCH_TOKENS)
        model = await device.load(load_language_model, checkpoint, ATTENTION)
        embeddings = inbox.pool.rows if inbox else None
        inputs_for = partial(
            RunnerInputs,
            model,
            checkpoint.family,
            embeddings=embeddings,
            most_adapters=settings.max_loras,
            task=checkpoint.task,
        )
        kv, runner = await KvPoolBuilder(worker, settings, layout, step_tokens, inputs_for).build()
        inputs = inputs_for(kv.rows.view(-1, *layout.block_shape))
        await device.run(warm_up_runner, runner, inputs)
        costs = draft_costs(runner, inputs) if settings.speculation else None
        backend = cls(worker, settings, model, runner, kv, layout, inbox, costs)
        worker.server.tasks.spawn(backend._engine.run(device.cores.pause_after_step))
        return backend

    def __init__(
        self,
        worker: Worker,
        settings: LanguageSettings,
        model: object,
        runner: Runner,
        kv: Pool,
        layout: CacheLayout,
        inbox: EmbeddingInbox | None,
        costs: DraftCosts | None,
    ) -> None:
        self._worker = worker
        self._checkpoint = worker.checkpoint
        self._model = model
        self._kv = kv
        self._inbox = inbox
        self._block_size = settings.block_size
        self._layout = layout
        device = worker.device
        beside = GPU_TOKENS_BESIDE_ANSWERS if device.is_gpu else CPU_TOKENS_BESIDE_ANSWERS
        limits = BatchLimits(
            sequences=settings.max_batch_size,
            tokens=device.batch_tokens(on_cpu=CPU_BATCH_TOKENS),
            prompt_tokens_beside_answers=settings.prompt_tokens_beside_answers or beside,
            adapters=settings.max_loras,
        )
        self._step_tokens = limits.tokens
        self._pool_tokens = layout.longest_sequence(kv.allocator.capacity, limits.tokens)
        # So any request that is accepted fits in the pool by itself.
        self.context_tokens = min(self._checkpoint.context_tokens, self._pool_tokens)
        executor = DeviceExecutor(runner, kv, device.thread, layout)
        self._engine = Engine(executor, kv.allocator, layout, limits, costs)
        self._speculates = costs is not None
        self._kv_cache = self._engine.scheduler.cache
        self._backlog = EngineBacklog()
        self._max_batch_size = settings.max_batch_size
        self._max_tail_tokens = settings.max_tail_tokens
        self._early_starts = EarlyStartBudget(
            batch_size=settings.max_batch_size,
            embedding_rows=inbox.pool.allocator.capacity if inbox else 0,
            kv_rows=kv.allocator.capacity,
            kv_rows_for=partial(layout.most_rows, step_tokens=limits.tokens),
        )

    def describe(self) -> pb.WorkerInfo:
        return pb.WorkerInfo(
            backend=pb.BACKEND_HF,
            capabilities=pb.Capabilities(
                max_context_tokens=self.context_tokens,
                max_image_tokens=self._inbox.pool.allocator.capacity if self._inbox else 0,
                pool_tokens=self._pool_tokens,
                block_size_tokens=self._block_size,
                max_tail_tokens=self._max_tail_tokens,
                step_tokens=self._step_tokens,
                handoff_kind=pb.HANDOFF_KIND_TICKET,
            ),
            load=pb.Load(
                batches=self._engine.steps,
                preemptions=self._engine.preemptions,
                tokens_computed=self._engine.tokens_computed,
                drafted_tokens=self._engine.drafted_tokens,
                accepted_tokens=self._engine.accepted_tokens,
                work=pb.Work(
                    prefill_seconds=self._engine.prompt_seconds,
                    decode_seconds=self._engine.answer_seconds,
                ),
            ),
        )

    def backlogs(self) -> list[pb.Backlog]:
        handoffs = self._worker.leases.count_in(self._kv)
        load = engine_load(self._engine, self._kv.allocator, self._max_batch_size, handoffs)
        return self._backlog.measure(load)

    def match_prefix(self, prompt: pb.Prompt) -> int:
        if (pooling := self._checkpoint.pooling) and pooling.is_mean:
            return 0
        keys = block_keys(prompt, self._block_size)
        return find_prefix(self._kv.allocator, self._layout, keys, prompt.token_ids).tokens

    async def clear_cache(self) -> None:
        self._kv.allocator.forget_all()

    async def prefill(
        self,
        job: GenerationJob,
        segments: abc.Sequence[pb.Segment],
        rendezvous: pb.Rendezvous | None,
        holder_id: str,
    ) -> pb.PrefillResponse:
        if rendezvous is not None:
            raise InvalidRequest("the HF back end hands off by ticket, not by rendezvous")
        sequence, scores = self._new_sequence(job, prefill_only=True), None
        if job.scores_prompt:
            scores = PromptLogprobs(list(job.prompt.token_ids), job.sampling.prompt_logprobs)
        sequence.reader = scores
        async with AsyncExitStack() as held:
            response = await self._read_prompt(job, sequence, segments, held)
            job.prompt_tokens.extend(scores.result() if scores else ())
            if not response.token.finish_reason:
                response.handoff.ticket.CopyFrom(self._issue_ticket(job, sequence, holder_id))
        return response

    async def pool(self, job: GenerationJob, segments: abc.Sequence[pb.Segment]) -> pb.PoolResponse:
        pooling = self._checkpoint.pooling
        assert pooling
        sequence = self._new_sequence(job, prefill_only=True)
        sequence.reader = outputs = PooledOutputs(pooling.is_mean)
        async with AsyncExitStack() as held:
            read = await self._read_prompt(job, sequence, segments, held)
        values = outputs.result()
        return pb.PoolResponse(
            values=[values[0] - values[1]] if pooling.score_token_ids else values,
            cached_tokens=read.cached_tokens,
            work_seconds=read.work_seconds,
        )

    async def _read_prompt(
        self,
        job: GenerationJob,
        sequence: Sequence,
        segments: abc.Sequence[pb.Segment],
        held: AsyncExitStack,
    ) -> pb.PrefillResponse:
        """The sequence keeps its rows until `held` is closed."""
        if self._inbox is None:
            raise Mismatch("this worker cannot prefill")
        self._inbox.check(segments)
        is_pending = any(segment.ticket.embedding.pending for segment in segments)
        if is_pending and not self._early_starts.try_take(len(sequence), held):
            await self._inbox.wait_for(segments)
        # KV blocks before embedding rows, always: whoever holds embedding rows can then finish and
        # give them back.
        await held.enter_async_context(self._engine.admit(sequence))
        cached_tokens = sequence.computed
        needed = needed_after(cached_tokens, job.prompt, segments)
        await self._receive_embeddings(self._inbox, sequence, needed, held)
        work_beside_encoders = sequence.work.seconds if is_pending else 0
        with span("run prefill", _span_attributes(sequence, cached_tokens)):
            [[token]] = [tokens async for tokens in self._engine.generate(sequence)]
        return pb.PrefillResponse(
            token=token_message(token),
            cached_tokens=cached_tokens,
            work_seconds=sequence.work.seconds - work_beside_encoders,
        )

    async def decode(
        self, job: GenerationJob, handoff: pb.KvHandoff, divert: Divert | None = None
    ) -> abc.AsyncGenerator[pb.DecodeResponse]:
        if handoff.HasField("rendezvous"):
            raise InvalidRequest("the HF back end needs handoff.ticket, and takes no rendezvous")
        has_ticket = handoff.HasField("ticket")
        if has_ticket:
            self._check_ticket(job, handoff.ticket)
        sequence = self._new_sequence(job, prefill_only=False)
        if self._speculates:
            vocabulary, size = self._checkpoint.vocabulary, self._checkpoint.vocabulary_size
            sequence.drafter = Drafter(job.transcript, vocabulary, job.sampling.prediction, size)
        is_adopted = has_ticket and self._worker.leases.issued(handoff.ticket)
        if is_adopted:
            self._adopt_rows(sequence, handoff.ticket)
        elif has_ticket:
            sequence.stored_tokens = handoff.ticket.kv.token_count
        async with AsyncExitStack() as held:
            held.enter_context(self._backlog.answering(job.transcript))
            await held.enter_async_context(self._engine.admit(sequence))
            cached_tokens = sequence.computed
            if not has_ticket:
                self._check_tail(job, sequence)
            elif not is_adopted:
                cached_tokens = sequence.cached_blocks * self._block_size
                await self._fetch_rows(sequence, handoff.ticket)
            with span("run decode", _span_attributes(sequence, cached_tokens)):
                async for tokens in self._engine.generate(sequence):
                    sequence.divert = divert
                    yield _decode_response(sequence, tokens, cached_tokens)
                    cached_tokens = 0

    async def _receive_embeddings(
        self,
        inbox: EmbeddingInbox,
        sequence: Sequence,
        segments: list[pb.Segment],
        held: AsyncExitStack,
    ) -> None:
        """Give the sequence its embeddings. The engine reads ahead while an encoder is awaited."""
        sequence.image_positions = positions_of(run for each in segments for run in each.spans)
        sequence.image_rows = await held.enter_async_context(inbox.reserve_rows(segments))
        await inbox.fill(sequence.image_rows, segments, partial(self._engine.start, sequence))

    def _issue_ticket(self, job: GenerationJob, sequence: Sequence, holder_id: str) -> pb.Ticket:
        content = self._kv_content(job.prompt, job.generated)
        rows = self._kv_cache.stored_rows(sequence)
        return self._worker.leases.issue(self._kv, rows, content, holder_id)

    def _check_tail(self, job: GenerationJob, sequence: Sequence) -> None:
        """Without a hand-off, whatever is not cached must be a short run of text."""
        cached_tokens = sequence.computed
        if len(sequence) - cached_tokens > self._max_tail_tokens:
            raise CacheMiss(
                f"only {cached_tokens} of {len(sequence)} tokens are cached here, so the call "
                "needs a hand-off"
            )
        needed_after(cached_tokens, job.prompt, [])  # raises if an image is not cached

    def _check_ticket(self, job: GenerationJob, ticket: pb.Ticket) -> None:
        if not job.generated:
            raise InvalidRequest("generated_token_ids must end with the token from Prefill")
        _check_kv(ticket, self._kv_content(job.prompt, job.generated[:-1]))
        rows = pb.Range(count=self._layout.stored_rows(ticket.kv.token_count))
        self._worker.redeemer.check(ticket, rows, self._kv)

    def _adopt_rows(self, sequence: Sequence, ticket: pb.Ticket) -> None:
        """Take over the rows of a ticket that this very worker issued, with no copy.

        The lease ends, because the answer goes on in its last block, which two could not share.
        """
        leases = self._worker.leases
        self._kv_cache.adopt(sequence, leases.verified(ticket).rows, ticket.kv.token_count)
        leases.release(ticket.lease_id)

    async def _fetch_rows(self, sequence: Sequence, ticket: pb.Ticket) -> None:
        """Fetch the blocks that the cache lacks, and any window and state."""
        if destination_rows := self._kv_cache.stored_rows(sequence)[sequence.cached_blocks :]:
            rows = pb.Range(start=sequence.cached_blocks, count=len(destination_rows))
            await self._worker.redeemer.redeem(ticket, rows, self._kv, destination_rows)

    def _new_sequence(self, job: GenerationJob, prefill_only: bool) -> Sequence:
        family = self._checkpoint.family
        positions = family.positions(self._model, job.prompt)
        keys = block_keys(job.prompt, self._block_size)
        whole = [
            each for each in job.prompt.images if family.encoder(each.modality).is_bidirectional
        ]
        spans = [span for image in whole for span in image.spans]
        image_spans = [range(span.start, span.start + span.count) for span in spans]
        adapter = self._worker.adapters.find(job.prompt.adapter)
        return Sequence(
            job.transcript,
            positions,
            keys,
            prefill_only,
            adapter=adapter if adapter and adapter.language else None,
            image_spans=image_spans,
            work=current_request().work,
        )

    def _kv_content(self, prompt: pb.Prompt, generated: list[int]) -> pb.KvContent:
        has_only_blocks = self._layout.has_only_blocks
        return pb.KvContent(
            block_size_tokens=self._block_size,
            layout=pb.KV_LAYOUT_LAYER_TOKEN_KV_HEAD if has_only_blocks else pb.KV_LAYOUT_HYBRID,
            token_count=len(prompt.token_ids) + len(generated),
            prompt_digest=prompt_digest(prompt, generated),
        )


def _decode_response(sequence: Sequence, tokens: list[Token], cached: int) -> pb.DecodeResponse:
    response = pb.DecodeResponse(tokens=map(token_message, tokens), cached_tokens=cached)
    if drafter := sequence.drafter:
        response.accepted_prediction_tokens = drafter.accepted_prediction_tokens
        response.rejected_prediction_tokens = drafter.rejected_prediction_tokens
    return response


def _span_attributes(sequence: Sequence, cached_tokens: int) -> dict[str, int]:
    return {"triptych.tokens": len(sequence), "triptych.cached_tokens": cached_tokens}


def _check_kv(ticket: pb.Ticket, expected: pb.KvContent) -> None:
    if not ticket.HasField("kv"):
        raise InvalidRequest("handoff.ticket is not a ticket for KV blocks")
    if ticket.kv.block_size_tokens != expected.block_size_tokens:
        raise Mismatch(
            f"the ticket has blocks of {ticket.kv.block_size_tokens} tokens, but this worker's "
            f"--block-size is {expected.block_size_tokens}"
        )
    if ticket.kv != expected:
        raise InvalidRequest(
            "the ticket is for another prompt. Send what Prefill was given, with its token added "
            "to generated_token_ids"
        )
