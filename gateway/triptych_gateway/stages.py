"""The calls that one request makes to the three stages."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass

from triptych import v1 as pb
from triptych_gateway.holder import Holder
from triptych_gateway.preparer import Prepared
from triptych_gateway.replica import Replica
from triptych_gateway.routing import Route


async def export(route: Route, image: pb.Image) -> bytes:
    replica = route.pick(pb.STAGE_ENCODER)
    with replica.call():
        call = pb.EncoderServiceStub(replica.channel).Export
        response = await call(pb.ExportRequest(image=image), metadata=replica.dialer.metadata())
    return response.safetensors


@dataclass(frozen=True)
class Stages:
    request_id: str
    prepared: Prepared
    route: Route

    async def encode(self, holder: Holder) -> Sequence[pb.EncodedImage]:
        replica = self.route.pick(pb.STAGE_ENCODER)
        request = pb.EncodeRequest(
            request_id=self.request_id,
            holder_id=holder.hold_at(replica),
            images=self.prepared.images,
            layouts=self.prepared.prompt.images,
        )
        with replica.call():
            encoder = pb.EncoderServiceStub(replica.channel)
            return (await encoder.Encode(request, metadata=replica.dialer.metadata())).images

    async def prefill(
        self,
        replica: Replica,
        sampling: pb.Sampling,
        images: Sequence[pb.EncodedImage],
        holder_id: str = "",
        rendezvous: pb.Rendezvous | None = None,
    ) -> pb.PrefillResponse:
        request = pb.PrefillRequest(
            request_id=self.request_id,
            holder_id=holder_id,
            rendezvous=rendezvous,
            prompt=self.prepared.prompt,
            images=images,
            sampling=sampling,
        )
        with replica.call():
            prefill = pb.PrefillServiceStub(replica.channel)
            return await prefill.Prefill(request, metadata=replica.dialer.metadata())

    async def decode(
        self, handoff: pb.KvHandoff, sampling: pb.Sampling, generated: list[int]
    ) -> AsyncGenerator[Sequence[pb.Token]]:
        replica = self.route.pick(pb.STAGE_DECODE)
        request = pb.DecodeRequest(
            request_id=self.request_id,
            prompt=self.prepared.prompt,
            sampling=sampling,
            generated_token_ids=generated,
            handoff=handoff,
        )
        with replica.call():
            call = pb.DecodeServiceStub(replica.channel).Decode(
                request, metadata=replica.dialer.metadata()
            )
            try:
                async for response in call:
                    yield response.tokens
            finally:
                call.cancel()
