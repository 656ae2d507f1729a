"""The transformers back end: our own engine, with the KV handed over by ticket."""

from collections import abc
from contextlib import AsyncExitStack
from functools import partial

from triptych import v1 as pb
from triptych.engine.engine import Engine
from triptych.engine.prefix_cache import find_prefix
from triptych.engine.scheduler import BatchLimits
from triptych.engine.sequence import Sequence
from triptych.errors import CacheMiss, InvalidRequest, Mismatch
from triptych.memory.pool import Pool
from triptych.models.halves import load_language_half
from triptych.protocol.prompts import block_keys, prompt_digest
from triptych.protocol.ranges import positions_of
from triptych.runner.attention.paged import block_shape
from triptych.runner.executor import DeviceExecutor
from triptych.runner.interface import Runner, RunnerInputs
from triptych.runner.selection import choose_runner
from triptych.runner.stock import ATTENTION
from triptych.settings import LanguageSettings
from triptych.telemetry.tracing import span
from triptych.workers.backends.embeddings import EmbeddingInbox, needed_after
from triptych.workers.backends.interface import GenerationJob, token_message
from triptych.workers.worker import Worker

CPU_BATCH_TOKENS = 512
# Prompt tokens in a step that answers wait for. On a CPU these about double its time.
CPU_TOKENS_BESIDE_ANSWERS, GPU_TOKENS_BESIDE_ANSWERS = 24, 256


class HfBackend:
    """Without an inbox for embeddings, it can only decode."""

    @classmethod
    async def load(
        cls, worker: Worker, settings: LanguageSettings, inbox: EmbeddingInbox | None = None
    ) -> "HfBackend":
        device, checkpoint = worker.device, worker.checkpoint
        shape = block_shape(checkpoint.config.text_config, settings.block_size)
        kv = await worker.register(device.kv_pool(settings, shape))
        model = await device.run(
            load_language_half, checkpoint, device.dtype, device.torch, ATTENTION
        )
        embeddings = inbox.pool.rows if inbox else None
        parts = RunnerInputs(model, checkpoint.family, kv.rows.view(-1, *shape), embeddings)
        runner = await device.run(choose_runner, parts, worker.fast_paths, settings.max_batch_size)
        backend = cls(worker, settings, model, runner, kv, inbox)
        worker.server.tasks.spawn(backend._engine.run(device.cores.give_way))
        return backend

    def __init__(
        self,
        worker: Worker,
        settings: LanguageSettings,
        model: object,
        runner: Runner,
        kv: Pool,
        inbox: EmbeddingInbox | None,
    ) -> None:
        self._worker = worker
        self._checkpoint = worker.checkpoint
        self._model = model
        self._kv = kv
        self._inbox = inbox
        self._block_size = settings.block_size
        # So any request that is accepted fits in the pool by itself.
        self.context_tokens = min(
            self._checkpoint.context_tokens, kv.allocator.capacity * settings.block_size
        )
        device = worker.device
        beside = GPU_TOKENS_BESIDE_ANSWERS if device.is_gpu else CPU_TOKENS_BESIDE_ANSWERS
        limits = BatchLimits(
            sequences=settings.max_batch_size,
            tokens=device.batch_tokens(on_cpu=CPU_BATCH_TOKENS),
            prompt_tokens_beside_answers=settings.prompt_tokens_beside_answers or beside,
        )
        executor = DeviceExecutor(runner, kv, device.thread, settings.block_size)
        self._engine = Engine(executor, kv.allocator, settings.block_size, limits)
        self._max_tail_tokens = settings.max_tail_tokens
        self._early: list[int] = []  # the sizes of the prompts that did not wait for their images
        self._most_early = settings.max_batch_size // 2
        room = kv.allocator.capacity * settings.block_size
        self._early_tokens = min(room, inbox.pool.allocator.capacity if inbox else 0) // 2

    def describe(self) -> pb.WorkerInfo:
        return pb.WorkerInfo(
            backend=pb.BACKEND_HF,
            capabilities=pb.Capabilities(
                max_context_tokens=self.context_tokens,
                max_image_tokens=self._inbox.pool.allocator.capacity if self._inbox else 0,
                pool_tokens=self._kv.allocator.capacity * self._block_size,
                block_size_tokens=self._block_size,
                max_tail_tokens=self._max_tail_tokens,
                handoff_kind=pb.HANDOFF_KIND_TICKET,
            ),
            load=pb.Load(
                waiting_requests=len(self._engine.scheduler.waiting),
                batches=self._engine.steps,
                preemptions=self._engine.preemptions,
                tokens_computed=self._engine.tokens_computed,
                work=pb.Work(
                    prefill_seconds=self._engine.prompt_seconds,
                    decode_seconds=self._engine.answer_seconds,
                ),
            ),
        )

    def match_prefix(self, prompt: pb.Prompt) -> int:
        keys = block_keys(prompt, self._block_size)
        return len(find_prefix(self._kv.allocator, keys, prompt.token_ids)) * self._block_size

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
        if self._inbox is None:
            raise Mismatch("this worker cannot prefill")
        self._inbox.check(segments)
        sequence = self._sequence(job, prefill_only=True)
        async with AsyncExitStack() as held:
            if not self._may_start_early(len(sequence), segments, held):
                await self._inbox.wait_for(segments)
            # Blocks before rows, always: whoever holds rows can then finish and give them back.
            await held.enter_async_context(self._engine.admit(sequence))
            cached_tokens = sequence.computed
            needed = needed_after(cached_tokens, job.prompt, segments)
            sequence.image_positions = positions_of(run for each in needed for run in each.spans)
            sequence.image_rows = await held.enter_async_context(self._inbox.room_for(needed))
            await self._inbox.fill(
                sequence.image_rows, needed, partial(self._engine.start, sequence)
            )
            with span("run prefill", _attributes(sequence, cached_tokens)):
                [[token]] = [tokens async for tokens in self._engine.generate(sequence)]
            response = pb.PrefillResponse(token=token_message(token), cached_tokens=cached_tokens)
            if not token.finish:
                content = self._kv_content(job.prompt, job.generated)
                ticket = self._worker.leases.issue(
                    self._kv, sequence.block_table, content, holder_id
                )
                response.handoff.ticket.CopyFrom(ticket)
        return response

    async def decode(
        self, job: GenerationJob, handoff: pb.KvHandoff
    ) -> abc.AsyncGenerator[pb.DecodeResponse]:
        if handoff.HasField("rendezvous"):
            raise InvalidRequest("the HF back end needs handoff.ticket, and takes no rendezvous")
        if has_ticket := handoff.HasField("ticket"):
            self._check_ticket(job, handoff.ticket)
        sequence = self._sequence(job, prefill_only=False)
        if has_ticket and self._worker.leases.issued(handoff.ticket):
            self._adopt(sequence, handoff.ticket)
        async with self._engine.admit(sequence):
            cached_tokens = sequence.computed
            if has_ticket:
                await self._take_over(sequence, handoff.ticket)
            elif len(sequence) - cached_tokens > self._max_tail_tokens:
                raise CacheMiss(
                    f"only {cached_tokens} of {len(sequence)} tokens are cached here, so the call "
                    "needs a hand-off"
                )
            else:
                needed_after(cached_tokens, job.prompt, [])
            with span("run decode", _attributes(sequence, cached_tokens)):
                async for tokens in self._engine.generate(sequence):
                    messages = map(token_message, tokens)
                    yield pb.DecodeResponse(tokens=messages, cached_tokens=cached_tokens)
                    cached_tokens = 0

    def _may_start_early(
        self, tokens: int, segments: abc.Sequence[pb.Segment], held: AsyncExitStack
    ) -> bool:
        """Prompts that wait for an encoder get half of everything, so that text never does."""
        if not any(segment.ticket.embedding.pending for segment in segments):
            return True
        tokens = -(-tokens // self._block_size) * self._block_size
        if len(self._early) >= self._most_early or sum(self._early) + tokens > self._early_tokens:
            return False
        self._early.append(tokens)
        held.callback(self._early.remove, tokens)
        return True

    def _check_ticket(self, job: GenerationJob, ticket: pb.Ticket) -> None:
        if not job.generated:
            raise InvalidRequest("generated_token_ids must end with the token from Prefill")
        _check_kv(ticket, self._kv_content(job.prompt, job.generated[:-1]))
        blocks = pb.Range(count=-(-ticket.kv.token_count // self._block_size))
        self._worker.redeemer.check(ticket, blocks, self._kv)

    def _adopt(self, sequence: Sequence, ticket: pb.Ticket) -> None:
        """The lease ends: the answer goes on in its last block, which two could not share."""
        leases = self._worker.leases
        sequence.block_table = list(leases.verified(ticket).rows)
        sequence.computed = ticket.kv.token_count
        self._kv.allocator.retain(sequence.block_table)
        leases.release(ticket.lease_id)

    async def _take_over(self, sequence: Sequence, ticket: pb.Ticket) -> None:
        """Fetch the blocks that the cache lacks."""
        start = sequence.computed // self._block_size
        end = -(-ticket.kv.token_count // self._block_size)
        if sequence.computed < ticket.kv.token_count:
            room = sequence.block_table[start:end]
            blocks = pb.Range(start=start, count=len(room))
            await self._worker.redeemer.redeem(ticket, blocks, self._kv, room)
        sequence.computed = ticket.kv.token_count

    def _sequence(self, job: GenerationJob, prefill_only: bool) -> Sequence:
        positions = self._checkpoint.family.positions(self._model, job.prompt)
        keys = block_keys(job.prompt, self._block_size)
        return Sequence(job.transcript, positions, keys, prefill_only)

    def _kv_content(self, prompt: pb.Prompt, generated: list[int]) -> pb.KvContent:
        return pb.KvContent(
            block_size_tokens=self._block_size,
            layout=pb.KV_LAYOUT_LAYER_TOKEN_KV_HEAD,
            token_count=len(prompt.token_ids) + len(generated),
            prompt_digest=prompt_digest(prompt, generated),
        )


def _attributes(sequence: Sequence, cached_tokens: int) -> dict[str, int]:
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
