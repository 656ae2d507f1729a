"""The calls that one attempt at a request makes to the three stages."""

from collections import Counter
from collections.abc import AsyncGenerator, Sequence

from triptych import v1 as pb
from triptych_gateway.answer import Answer
from triptych_gateway.holder import Holder
from triptych_gateway.preparer import Prepared
from triptych_gateway.replica import Replica
from triptych_gateway.routing import Route
from triptych_gateway.session import Session


async def export(route: Route, image: pb.Image) -> bytes:
    replica = route.pick(pb.STAGE_ENCODER, Counter())
    async with replica.session.call():
        call = pb.EncoderServiceStub(replica.channel).Export
        response = await call(pb.ExportRequest(image=image), metadata=replica.dialer.metadata())
    return response.safetensors


class Stages:
    def __init__(
        self, request_id: str, prepared: Prepared, route: Route, failures: Counter[Replica]
    ) -> None:
        self.prepared = prepared
        self.route = route
        self.sessions: set[Session] = set()  # every one that was picked
        self._request_id = request_id
        self._failures = failures

    def pick(self, stage: "pb.Stage.ValueType") -> Session:
        session = self.route.pick(stage, self._failures).session
        self.sessions.add(session)
        return session

    async def encode(self, encoder: Session, holder: Holder) -> Sequence[pb.EncodedImage]:
        request = pb.EncodeRequest(
            request_id=self._request_id,
            holder_id=holder.hold_at(encoder),
            images=self.prepared.images,
            layouts=self.prepared.prompt.images,
        )
        async with encoder.call():
            stub, dialer = pb.EncoderServiceStub(encoder.replica.channel), encoder.replica.dialer
            return (await stub.Encode(request, metadata=dialer.metadata())).images

    async def prefill(
        self,
        prefill: Session,
        answer: Answer,
        images: Sequence[pb.EncodedImage],
        holder_id: str = "",
        rendezvous: pb.Rendezvous | None = None,
    ) -> pb.PrefillResponse:
        request = pb.PrefillRequest(
            request_id=self._request_id,
            holder_id=holder_id,
            rendezvous=rendezvous,
            prompt=self.prepared.prompt,
            images=images,
            sampling=answer.sampling,
            generated_token_ids=answer.token_ids,
        )
        async with prefill.call():
            stub, dialer = pb.PrefillServiceStub(prefill.replica.channel), prefill.replica.dialer
            return await stub.Prefill(request, metadata=dialer.metadata())

    async def decode(
        self, decode: Session, answer: Answer, handoff: pb.KvHandoff, generated: list[int]
    ) -> AsyncGenerator[Sequence[pb.Token]]:
        request = pb.DecodeRequest(
            request_id=self._request_id,
            prompt=self.prepared.prompt,
            sampling=answer.sampling,
            generated_token_ids=generated,
            handoff=handoff,
        )
        async with decode.call():
            stub, dialer = pb.DecodeServiceStub(decode.replica.channel), decode.replica.dialer
            call = stub.Decode(request, metadata=dialer.metadata())
            try:
                async for response in call:
                    yield response.tokens
            finally:
                call.cancel()
