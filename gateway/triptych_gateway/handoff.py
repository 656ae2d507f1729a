"""The two ways that a request gets from prefill to decode."""

import secrets
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from triptych import v1 as pb
from triptych.serving.tasks import together
from triptych.telemetry.tracing import trace_metadata
from triptych_gateway.holder import Holder
from triptych_gateway.stages import Stages


class ByTicket:
    """Prefill answers with a ticket, and then decode is called with it."""

    def __init__(self, stages: Stages, kv: Holder) -> None:
        self._stages = stages
        self._kv = kv

    async def prefill(self, images: Sequence[pb.EncodedImage]) -> pb.Token:
        replica = self._stages.route.pick(pb.STAGE_PREFILL)
        self._prefilled = await self._stages.prefill(replica, images, self._kv.hold_at(replica))
        return self._prefilled.token

    async def decode(self) -> AsyncGenerator[Sequence[pb.Token]]:
        handoff, token = self._prefilled.handoff, self._prefilled.token
        async with aclosing(self._stages.decode(handoff, [token.id], trace_metadata())) as stream:
            async for tokens in stream:
                self._kv.release()
                yield tokens

    async def aclose(self) -> None:
        self._kv.release()


class ByRendezvous:
    """Both are called at once. Each would wait minutes for the other, so a failure cancels both."""

    def __init__(self, stages: Stages) -> None:
        self._stages = stages
        self._trace = trace_metadata()  # the request's own span, not prefill's
        self._stream: AsyncGenerator[Sequence[pb.Token]] | None = None

    async def prefill(self, images: Sequence[pb.EncodedImage]) -> pb.Token:
        replica = self._stages.route.pick(pb.STAGE_PREFILL)
        place = replica.info.capabilities.rendezvous
        rendezvous = pb.Rendezvous(host=place.host, port=place.port, room=secrets.randbits(63))
        self._stream = self._stages.decode(pb.KvHandoff(rendezvous=rendezvous), [], self._trace)
        prefilled, self._first = await together(
            self._stages.prefill(replica, images, rendezvous=rendezvous), anext(self._stream)
        )
        return prefilled.token

    async def decode(self) -> AsyncGenerator[Sequence[pb.Token]]:
        if self._stream:
            yield self._first
            async for tokens in self._stream:
                yield tokens

    async def aclose(self) -> None:
        if self._stream:
            await self._stream.aclose()


def handoff_for(stages: Stages, kv: Holder) -> ByTicket | ByRendezvous:
    kind = stages.route.anchor.capabilities.handoff_kind
    return ByRendezvous(stages) if kind == pb.HANDOFF_KIND_RENDEZVOUS else ByTicket(stages, kv)
