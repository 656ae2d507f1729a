"""Walks a request through the stages with no help from the gateway but Prepare."""

import asyncio
import secrets

from triptych import v1 as pb


class ByHand:
    """Builds each stage's request from the replies before it."""

    def __init__(self, stack, messages, **sampling):
        self.stack = stack
        self.messages = messages
        self.sampling = pb.Sampling(**{"temperature": 0, "max_tokens": 8} | sampling)
        self.holder_id = secrets.token_hex(8)

    async def __aenter__(self):
        request = pb.PrepareRequest(messages=self.messages, sampling=self.sampling)
        self.prepared = await self.stack.stub("gateway").Prepare(request)
        return self

    async def __aexit__(self, *error):
        for role in ("encoder", "prefill"):
            release = pb.ReleaseRequest(holder_id=self.holder_id)
            await self.stack.stub(role, "Transfer").Release(release)

    def encode_request(self):
        files = [
            part.image.data or part.video.data for each in self.messages for part in each.parts
        ]
        images = [pb.Image(data=data) for data in files if data]
        for image, prepared in zip(images, self.prepared.images, strict=False):
            image.MergeFrom(prepared)
        layouts = self.prepared.prompt.images
        return pb.EncodeRequest(images=images, layouts=layouts, holder_id=self.holder_id)

    async def prefill_request(self):
        images = []
        if self.prepared.prompt.images:
            images = (await self.stack.stub("encoder").Encode(self.encode_request())).images
        return pb.PrefillRequest(
            prompt=self.prepared.prompt,
            sampling=self.prepared.sampling,
            images=images,
            holder_id=self.holder_id,
        )

    async def decode_request(self, prefill_request=None):
        prefill_request = prefill_request or await self.prefill_request()
        reply = await self.stack.stub("prefill").Prefill(prefill_request)
        return pb.DecodeRequest(
            prompt=self.prepared.prompt,
            sampling=self.prepared.sampling,
            generated_token_ids=[*prefill_request.generated_token_ids, reply.token.id],
            handoff=reply.handoff,
        )

    async def prefill_and_decode(self, request):
        """The whole answer's ids, by whichever hand-off the workers use."""
        place = self.stack.prefill.describe().capabilities.rendezvous
        if not place.port:
            return await self.decode(await self.decode_request(request))
        request.rendezvous.MergeFrom(place)
        request.rendezvous.room = secrets.randbits(63)
        decoding = pb.DecodeRequest(
            prompt=request.prompt,
            sampling=request.sampling,
            generated_token_ids=request.generated_token_ids,
            handoff=pb.KvHandoff(rendezvous=request.rendezvous),
        )
        prefilling = self.stack.stub("prefill").Prefill(request)
        return (await asyncio.gather(prefilling, self.decode(decoding)))[1]

    async def decode(self, request):
        """The whole answer's ids."""
        stream = self.stack.stub("decode").Decode(request)
        decoded = [token.id async for response in stream for token in response.tokens]
        return [*request.generated_token_ids, *decoded]
