"""The two ways that a request gets from prefill to decode."""

import secrets
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from triptych import v1 as pb
from triptych.serving.tasks import Tasks, all_of
from triptych_gateway.holder import Holder
from triptych_gateway.stages import Stages


class ByTicket:
    """Prefill answers with a ticket, and then decode is called with it."""

    def __init__(self, stages: Stages, sampling: pb.Sampling, kv: Holder) -> None:
        self._stages = stages
        self._sampling = sampling
        self._kv = kv

    async def prefill(self, images: Sequence[pb.EncodedImage]) -> pb.Token:
        replica = self._stages.route.pick(pb.STAGE_PREFILL)
        self._prefilled = await self._stages.prefill(
            replica, self._sampling, images, self._kv.hold_at(replica)
        )
        return self._prefilled.token

    async def decode(self) -> AsyncGenerator[Sequence[pb.Token]]:
        handoff, token = self._prefilled.handoff, self._prefilled.token
        async with aclosing(self._stages.decode(handoff, self._sampling, [token.id])) as stream:
            async for tokens in stream:
                self._kv.release()
                yield tokens

    async def aclose(self) -> None:
        self._kv.release()


class ByRendezvous:
    """Both are called at once. Each would wait minutes for the other, so a failure cancels both."""

    def __init__(self, stages: Stages, sampling: pb.Sampling) -> None:
        self._stages = stages
        self._sampling = sampling
        self._stream: AsyncGenerator[Sequence[pb.Token]] | None = None

    async def prefill(self, images: Sequence[pb.EncodedImage]) -> pb.Token:
        replica = self._stages.route.pick(pb.STAGE_PREFILL)
        place = replica.info.capabilities.rendezvous
        rendezvous = pb.Rendezvous(host=place.host, port=place.port, room=secrets.randbits(63))
        self._stream = self._stages.decode(pb.KvHandoff(rendezvous=rendezvous), self._sampling, [])
        prefilling = self._stages.prefill(replica, self._sampling, images, rendezvous=rendezvous)
        results: list[Any] = await all_of([prefilling, anext(self._stream)])
        prefilled: pb.PrefillResponse = results[0]
        self._first: Sequence[pb.Token] = results[1]
        return prefilled.token

    async def decode(self) -> AsyncGenerator[Sequence[pb.Token]]:
        if self._stream:
            yield self._first
            async for tokens in self._stream:
                yield tokens

    async def aclose(self) -> None:
        if self._stream:
            await self._stream.aclose()


def handoff_for(stages: Stages, sampling: pb.Sampling, tasks: Tasks) -> ByTicket | ByRendezvous:
    if stages.route.anchor.capabilities.handoff_kind == pb.HANDOFF_KIND_RENDEZVOUS:
        return ByRendezvous(stages, sampling)
    return ByTicket(stages, sampling, Holder(tasks))
