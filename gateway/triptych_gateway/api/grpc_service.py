"""GatewayService."""

from collections.abc import AsyncIterator

from triptych import v1 as pb
from triptych.rpc.interceptor import Context
from triptych_gateway.fleet.link_speeds import measure_links
from triptych_gateway.request.pipeline import Pipeline


class GatewayService(pb.GatewayServiceServicer):
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def Generate(
        self, request: pb.GenerateRequest, context: Context
    ) -> AsyncIterator[pb.GenerateResponse]:
        return self._pipeline.generate(request)

    async def Prepare(self, request: pb.PrepareRequest, context: Context) -> pb.PrepareResponse:
        prepared = await self._pipeline.prepare(request)
        return pb.PrepareResponse(prompt=prepared.prompt, sampling=prepared.samplings[0])

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        return pb.EmbedResponse(safetensors=await self._pipeline.embed(request.image))

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        return pb.DetokenizeResponse(text=await self._pipeline.detokenize(request.token_ids))

    async def Status(self, request: pb.StatusRequest, context: Context) -> pb.StatusResponse:
        return await self._pipeline.status()

    async def ClearCaches(
        self, request: pb.ClearCachesRequest, context: Context
    ) -> pb.ClearCachesResponse:
        return pb.ClearCachesResponse(workers=await self._pipeline.fleet.clear_caches())

    async def MeasureLinks(
        self, request: pb.MeasureLinksRequest, context: Context
    ) -> pb.MeasureLinksResponse:
        return pb.MeasureLinksResponse(links=await measure_links(self._pipeline.fleet.replicas()))
