"""One try at carrying a request's answers to their ends: encode, prefill, decode."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, aclosing

from triptych import v1 as pb
from triptych.serving.tasks import Tasks, all_of
from triptych_gateway.answer import Answer
from triptych_gateway.holder import Holder
from triptych_gateway.observer import Observer
from triptych_gateway.session import Session
from triptych_gateway.stages import Stages


class Attempt:
    def __init__(
        self, stages: Stages, observer: Observer, tasks: Tasks, on_decoding: Callable[[], None]
    ) -> None:
        self._stages = stages
        self._observer = observer
        self._tasks = tasks
        self._on_decoding = on_decoding
        self._encoders: list[Session] = []
        self._images: Sequence[pb.EncodedImage] = []

    async def run(self, answers: list[Answer]) -> None:
        stages = self._stages
        with Holder(self._tasks, users=len(answers)) as self._embeddings:
            if stages.prepared.images:
                with self._observer.stage("encode"):
                    self._encoders = [encoder := stages.pick(pb.STAGE_ENCODER)]
                    self._images = await stages.encode(encoder, self._embeddings)
            await all_of(map(self._finish, answers))

    async def _finish(self, answer: Answer) -> None:
        if self._stages.route.anchor.capabilities.handoff_kind == pb.HANDOFF_KIND_RENDEZVOUS:
            await self._by_rendezvous(answer)
        else:
            await self._by_ticket(answer)
        answer.end()

    async def _by_ticket(self, answer: Answer) -> None:
        """Prefill answers with a ticket, and then decode is called with it."""
        prefill = self._stages.pick(pb.STAGE_PREFILL)
        with Holder(self._tasks) as kv:
            handoff = await self._prefill(prefill, answer, holder_id=kv.hold_at(prefill))
            if not answer.finish_reason:
                await self._decode(answer, handoff, list(answer.token_ids), prefill, kv.release)

    async def _by_rendezvous(self, answer: Answer) -> None:
        """Both are called at once. A failure cancels the other, which would wait for minutes."""
        prefill, prefilled = self._stages.pick(pb.STAGE_PREFILL), asyncio.Event()
        place = prefill.replica.info.capabilities.rendezvous
        rendezvous = pb.Rendezvous(host=place.host, port=place.port, room=secrets.randbits(63))

        async def prefilling() -> None:
            await self._prefill(prefill, answer, rendezvous=rendezvous)
            prefilled.set()

        handoff = pb.KvHandoff(rendezvous=rendezvous)
        decoding = self._decode(answer, handoff, list(answer.token_ids), prefill, after=prefilled)
        await all_of([prefilling(), decoding])

    async def _prefill(
        self,
        prefill: Session,
        answer: Answer,
        holder_id: str = "",
        rendezvous: pb.Rendezvous | None = None,
    ) -> pb.KvHandoff:
        with self._observer.stage("prefill"):
            async with AsyncExitStack() as owners:
                for encoder in self._encoders:
                    await owners.enter_async_context(encoder.relied_on())
                reply = await self._stages.prefill(
                    prefill, answer, self._images, holder_id, rendezvous
                )
        self._embeddings.leave()
        answer.extend([reply.token])
        return reply.handoff

    async def _decode(
        self,
        answer: Answer,
        handoff: pb.KvHandoff,
        generated: list[int],
        prefill: Session,
        on_handed_over: Callable[[], None] = lambda: None,
        after: asyncio.Event | None = None,
    ) -> None:
        decode = self._stages.pick(pb.STAGE_DECODE)
        with self._observer.stage("decode"):
            async with aclosing(self._stages.decode(decode, answer, handoff, generated)) as stream:
                async with prefill.relied_on():
                    tokens = await anext(stream, None)
                on_handed_over()
                if after:  # only prefill's copy of the first token has its logprobs
                    await after.wait()
                self._on_decoding()
                while tokens:
                    answer.extend(tokens)
                    tokens = None if answer.cut_short else await anext(stream, None)
