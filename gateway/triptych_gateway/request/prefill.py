"""The calls that one attempt at a request makes to the three stages."""

from collections import Counter
from collections.abc import AsyncGenerator, Sequence

from triptych import v1 as pb
from triptych_gateway.fleet.pairing import Route
from triptych_gateway.fleet.session import Session
from triptych_gateway.inputs.preparer import PreparedRequest
from triptych_gateway.outputs.answer import Answer
from triptych_gateway.request.lease_keeper import LeaseKeeper
from triptych_gateway.routing.affinity import Affinity
from triptych_gateway.routing.placement import Placement


async def export(route: Route, image: pb.Image) -> bytes:
    replica = route.best(pb.STAGE_ENCODER, Counter())[0]
    async with replica.session.call():
        call = pb.EncoderServiceStub(replica.channel).Export
        response = await call(pb.ExportRequest(image=image), metadata=replica.dialer.metadata())
    return response.safetensors


class Stages:
    def __init__(
        self, request_id: str, prepared: PreparedRequest, placement: Placement, affinity: Affinity
    ) -> None:
        self.prepared = prepared
        self.placement = placement
        self._request_id = request_id
        self._affinity = affinity

    async def match(self, worker: Session) -> int:
        """How many of the prompt's tokens the worker has cached."""
        replica, prompt = worker.replica, self.prepared.prompt
        if len(prompt.token_ids) <= replica.info.capabilities.block_size_tokens:
            return 0
        async with worker.call(is_work=False):
            call, metadata = (
                pb.WorkerServiceStub(replica.channel).MatchPrefix,
                replica.dialer.metadata(),
            )
            return (
                await call(pb.MatchPrefixRequest(prompt=prompt), metadata=metadata)
            ).cached_tokens

    async def encode(
        self,
        encoder: Session,
        tiles: dict[int, list[int]],
        holder: LeaseKeeper,
        defer: bool,
        fail_if_full: bool,
    ) -> Sequence[pb.EncodedImage]:
        """`tiles` says, by image, what this encoder takes."""
        request = pb.EncodeRequest(
            request_id=self._request_id,
            holder_id=holder.hold_at(encoder),
            images=[self.prepared.images[index].image for index in tiles],
            layouts=[self.prepared.prompt.images[index] for index in tiles],
            tiles=[pb.TileSelection(indices=indices) for indices in tiles.values()],
            cache_salt=self.prepared.prompt.cache_salt,
            defer=defer,
            fail_if_full=fail_if_full,
        )
        async with encoder.call():
            stub, dialer = pb.EncoderServiceStub(encoder.replica.channel), encoder.replica.dialer
            return (await stub.Encode(request, metadata=dialer.metadata())).images

    async def wait_for(self, encoder: Session, lease_ids: list[str]) -> None:
        async with encoder.call():
            stub, dialer = pb.TransferServiceStub(encoder.replica.channel), encoder.replica.dialer
            await stub.Await(pb.AwaitRequest(lease_ids=lease_ids), metadata=dialer.metadata())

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
        self._affinity.remember(prefill.replica, self.prepared.prompt)
        async with prefill.call():
            stub, dialer = pb.PrefillServiceStub(prefill.replica.channel), prefill.replica.dialer
            return await stub.Prefill(request, metadata=dialer.metadata())

    async def decode(
        self, decode: Session, answer: Answer, handoff: pb.KvHandoff
    ) -> AsyncGenerator[pb.DecodeResponse]:
        request = pb.DecodeRequest(
            request_id=self._request_id,
            prompt=self.prepared.prompt,
            sampling=answer.sampling,
            generated_token_ids=answer.token_ids,
            handoff=handoff,
        )
        async with decode.call():
            stub, dialer = pb.DecodeServiceStub(decode.replica.channel), decode.replica.dialer
            call = stub.Decode(request, metadata=dialer.metadata())
            try:
                async for response in call:
                    yield response
            finally:
                call.cancel()
                self._affinity.remember(decode.replica, self.prepared.prompt, answer.token_ids)
