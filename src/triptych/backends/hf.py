"""The transformers back end: our own engine, with the KV handed over by ticket."""

from collections import abc
from contextlib import AsyncExitStack

from triptych import v1 as pb
from triptych.backends.embeddings import EmbeddingInbox
from triptych.backends.interface import Job, token_message
from triptych.engine.attention import block_shape
from triptych.engine.engine import Engine
from triptych.engine.packed import pack_linears
from triptych.engine.runner import ATTENTION, StockRunner
from triptych.engine.sequence import Sequence
from triptych.errors import InvalidRequest, Mismatch
from triptych.memory.pool import Pool
from triptych.models.halves import load_language_half
from triptych.prompts import prompt_digest
from triptych.ranges import positions_of
from triptych.serving.settings import LanguageSettings
from triptych.serving.worker import Worker
from triptych.telemetry.tracing import span

CPU_BATCH_TOKENS = 512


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
        await device.run(pack_linears, model)
        backend = cls(worker, settings, model, kv, inbox)
        worker.server.tasks.spawn(backend._engine.run())
        return backend

    def __init__(
        self,
        worker: Worker,
        settings: LanguageSettings,
        model: object,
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
        runner = StockRunner(
            model,
            cache=kv.rows.view(-1, *kv.row_shapes["kv"]),
            embeddings=inbox.pool.rows if inbox else None,
            decoder_arguments=self._checkpoint.family.decoder_arguments,
        )
        self._engine = Engine(
            runner,
            kv,
            worker.device.thread,
            settings.block_size,
            settings.max_batch_size,
            worker.device.batch_tokens(on_cpu=CPU_BATCH_TOKENS),
        )

    def describe(self) -> pb.WorkerInfo:
        return pb.WorkerInfo(
            backend=pb.BACKEND_HF,
            capabilities=pb.Capabilities(
                max_context_tokens=self.context_tokens,
                max_image_tokens=self._inbox.pool.allocator.capacity if self._inbox else 0,
                pool_tokens=self._kv.allocator.capacity * self._block_size,
                block_size_tokens=self._block_size,
                handoff_kind=pb.HANDOFF_KIND_TICKET,
            ),
            load=pb.Load(
                waiting_requests=len(self._engine.scheduler.waiting),
                batches=self._engine.steps,
                preemptions=self._engine.preemptions,
            ),
        )

    async def prefill(
        self,
        job: Job,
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
        sequence.image_positions = positions_of(span for each in segments for span in each.spans)
        async with AsyncExitStack() as held:
            # Blocks before rows, always: whoever holds rows can then finish and give them back.
            await held.enter_async_context(self._engine.admit(sequence))
            sequence.image_rows = await held.enter_async_context(self._inbox.receive(segments))
            with span("run prefill", {"triptych.tokens": len(sequence)}):
                [[token]] = [tokens async for tokens in self._engine.generate(sequence)]
            response = pb.PrefillResponse(token=token_message(token))
            if not token.finish:
                content = self._kv_content(job.prompt, job.generated)
                ticket = self._worker.leases.issue(
                    self._kv, sequence.block_table, content, holder_id
                )
                response.handoff.ticket.CopyFrom(ticket)
        return response

    async def decode(self, job: Job, handoff: pb.KvHandoff) -> abc.AsyncGenerator[list[pb.Token]]:
        if not handoff.HasField("ticket"):
            raise InvalidRequest("the HF back end needs handoff.ticket, and takes no rendezvous")
        if not job.generated:
            raise InvalidRequest("generated_token_ids must end with the token from Prefill")
        content = self._kv_content(job.prompt, job.generated[:-1])
        _check_kv(handoff.ticket, content)
        blocks = pb.Range(count=-(-content.token_count // self._block_size))
        self._worker.redeemer.check(handoff.ticket, blocks, self._kv)
        sequence = self._sequence(job, prefill_only=False)
        async with self._engine.admit(sequence):
            room = sequence.block_table[: blocks.count]
            await self._worker.redeemer.redeem(handoff.ticket, blocks, self._kv, room)
            sequence.computed = content.token_count
            with span("run decode"):
                async for tokens in self._engine.generate(sequence):
                    yield [token_message(token) for token in tokens]

    def _sequence(self, job: Job, prefill_only: bool) -> Sequence:
        positions = self._checkpoint.family.positions(self._model, job.prompt)
        return Sequence(job.transcript, positions, prefill_only)

    def _kv_content(self, prompt: pb.Prompt, generated: list[int]) -> pb.KvContent:
        return pb.KvContent(
            block_size_tokens=self._block_size,
            layout=pb.KV_LAYOUT_LAYER_TOKEN_KV_HEAD,
            token_count=len(prompt.token_ids) + len(generated),
            prompt_digest=prompt_digest(prompt, generated),
        )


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
