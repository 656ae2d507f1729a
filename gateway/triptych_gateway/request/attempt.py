"""One try at carrying a request's answers to their ends: encode, prefill, decode."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import aclosing, nullcontext

from triptych import v1 as pb
from triptych.rpc.tasks import BackgroundTasks, all_of, first_of
from triptych_gateway.fleet.session import Session, cancel_if_any_lost
from triptych_gateway.outputs.answer import Answer
from triptych_gateway.request.encode import Embeddings
from triptych_gateway.request.lease_keeper import LeaseKeeper
from triptych_gateway.request.prefill import Stages
from triptych_gateway.request.stats import RequestStats


class Attempt:
    def __init__(
        self,
        stages: Stages,
        observer: RequestStats,
        tasks: BackgroundTasks,
        on_decoding: Callable[[], None],
    ) -> None:
        self._stages = stages
        self._prompt = stages.prepared.prompt
        self._observer = observer
        self._tasks = tasks
        self._on_decoding = on_decoding
        self._embeddings = Embeddings(stages, tasks)
        self._prefilled = asyncio.Event()  # for the first answer
        kind = stages.placement.route.anchor.capabilities.handoff_kind
        self._by_ticket = kind != pb.HANDOFF_KIND_RENDEZVOUS

    async def run(self, answers: list[Answer], trust_caches: bool) -> None:
        """What a worker says that it has cached may be gone by the time that it is needed."""
        stages, asks_workers = self._stages, trust_caches and self._by_ticket
        if asks_workers and (decode := await self._holder_of_the_conversation()):
            await all_of(self._without_prefill(answer, decode) for answer in answers)
            return
        prefill = stages.placement.choose_prefill()
        cached_tokens = await stages.match(prefill) if asks_workers and self._prompt.images else 0
        self._unprefilled = len(answers)
        with self._embeddings:
            if indices := self._images_past(cached_tokens):
                await self._encode_and_finish(indices, answers, prefill)
            else:
                await self._finish_all(answers, prefill)

    async def _holder_of_the_conversation(self) -> Session | None:
        """A decode worker that lacks only a short tail of text."""
        decode = self._stages.placement.choose_decode(prefill=None)
        longest = decode.replica.info.capabilities.max_tail_tokens
        cached = await self._stages.match(decode) if longest else 0
        tail = len(self._prompt.token_ids) - cached
        return (
            decode if tail <= min(longest, 2 * cached) and not self._images_past(cached) else None
        )

    def _images_past(self, tokens: int) -> list[int]:
        ends = [image.spans[-1].start + image.spans[-1].count for image in self._prompt.images]
        return [index for index, end in enumerate(ends) if end > tokens]

    async def _encode_and_finish(
        self, indices: list[int], answers: list[Answer], prefill: Session
    ) -> None:
        """Prefill starts on the tickets, while the encoders are still at work."""
        admitted = asyncio.Event()

        async def encode() -> None:
            with self._observer.stage("encode"):
                # At a rendezvous, decode would hold its blocks through the whole encode.
                await self._embeddings.request(indices, prefill, defer=self._by_ticket)
                admitted.set()
                await first_of([self._embeddings.wait(), self._prefilled.wait()])

        async def finish() -> None:
            await admitted.wait()
            await self._finish_all(answers, prefill)

        await all_of([encode(), finish()])

    async def _finish_all(self, answers: list[Answer], prefill: Session) -> None:
        async def finish(answer: Answer) -> None:
            if answer is not answers[0]:
                await self._prefilled.wait()  # and then finds the prompt cached
            await (self._with_ticket if self._by_ticket else self._at_rendezvous)(answer, prefill)
            answer.end()

        await all_of(map(finish, answers))

    async def _without_prefill(self, answer: Answer, decode: Session) -> None:
        await self._decode(answer, pb.KvHandoff(), decode=decode)
        answer.end()

    async def _with_ticket(self, answer: Answer, prefill: Session) -> None:
        """Prefill answers with a ticket, and then decode is called with it."""
        with LeaseKeeper(self._tasks) as kv:
            handoff = await self._prefill(prefill, answer, holder_id=kv.hold_at(prefill))
            if not answer.finish_reason:
                await self._decode(answer, handoff, prefill, on_handed_over=kv.release)

    async def _at_rendezvous(self, answer: Answer, prefill: Session) -> None:
        """Both are called at once. A failure cancels the other, which would wait for minutes."""
        place, prefilled = prefill.replica.info.capabilities.rendezvous, asyncio.Event()
        rendezvous = pb.Rendezvous(host=place.host, port=place.port, room=secrets.randbits(63))

        async def prefilling() -> None:
            await self._prefill(prefill, answer, rendezvous=rendezvous)
            prefilled.set()

        handoff = pb.KvHandoff(rendezvous=rendezvous)
        await all_of([self._decode(answer, handoff, prefill, after=prefilled), prefilling()])

    async def _prefill(
        self,
        prefill: Session,
        answer: Answer,
        holder_id: str = "",
        rendezvous: pb.Rendezvous | None = None,
    ) -> pb.KvHandoff:
        with self._observer.stage("prefill"):
            async with cancel_if_any_lost(self._embeddings.owners()):
                images = self._embeddings.images
                reply = await self._stages.prefill(prefill, answer, images, holder_id, rendezvous)
        self._prefilled.set()
        self._unprefilled -= 1
        if not self._unprefilled:
            self._embeddings.close()
        self._observer.see_cached(reply.cached_tokens)
        answer.extend([reply.token])
        return reply.handoff

    async def _decode(
        self,
        answer: Answer,
        handoff: pb.KvHandoff,
        prefill: Session | None = None,
        decode: Session | None = None,
        on_handed_over: Callable[[], None] = lambda: None,
        after: asyncio.Event | None = None,
    ) -> None:
        decode = decode or self._stages.placement.choose_decode(prefill)
        with self._observer.stage("decode"):
            async with aclosing(self._stages.decode(decode, answer, handoff)) as stream:
                async with prefill.cancel_if_lost() if prefill else nullcontext():
                    response = await anext(stream, None)
                on_handed_over()
                if after:  # only prefill's copy of the first token has its logprobs
                    await after.wait()
                self._on_decoding()
                if response:
                    self._observer.see_cached(response.cached_tokens)
                while response:
                    answer.extend(response.tokens)
                    response = None if answer.cut_short else await anext(stream, None)
