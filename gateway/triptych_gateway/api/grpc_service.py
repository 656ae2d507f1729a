"""The gRPC API."""

from collections.abc import AsyncIterator

from triptych import v1 as pb
from triptych.rpc.interceptor import Context
from triptych_gateway.api.embedding import embeddable_in
from triptych_gateway.gateway import Gateway
from triptych_gateway.request.generation import GenerationRequest


class GatewayService(pb.GatewayServiceServicer):
    """The `GatewayService` of gateway.proto, as a translation onto `Gateway`."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def Generate(
        self, request: pb.GenerateRequest, context: Context
    ) -> AsyncIterator[pb.GenerateResponse]:
        return self._gateway.generate(_translate(request))

    async def Prepare(self, request: pb.PrepareRequest, context: Context) -> pb.PrepareResponse:
        prepared = await self._gateway.prepare(_translate(request))
        images = [item.message for item in prepared.images]
        return pb.PrepareResponse(
            prompt=prepared.prompt, sampling=prepared.samplings[0], images=images
        )

    async def Embeddings(
        self, request: pb.EmbeddingsRequest, context: Context
    ) -> pb.EmbeddingsResponse:
        return await self._gateway.retrieval.embeddings(request)

    async def Score(self, request: pb.ScoreRequest, context: Context) -> pb.ScoreResponse:
        return await self._gateway.retrieval.score(request)

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        file = await self._gateway.embed(
            embeddable_in(request), request.mm_processor_kwargs, request.model
        )
        return pb.EmbedResponse(safetensors=file)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        add_special = request.add_special_tokens or not request.HasField("add_special_tokens")
        return pb.TokenizeResponse(
            token_ids=await self._gateway.raw_tokenizer.encode(request.text, add_special),
            max_model_len=self._gateway.fleet.context_tokens(),
        )

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        return pb.DetokenizeResponse(text=await self._gateway.detokenize(request.token_ids))

    async def Status(self, request: pb.StatusRequest, context: Context) -> pb.StatusResponse:
        return await self._gateway.status()

    async def ClearCaches(
        self, request: pb.ClearCachesRequest, context: Context
    ) -> pb.ClearCachesResponse:
        return pb.ClearCachesResponse(workers=await self._gateway.clear_caches())

    async def MeasureLinks(
        self, request: pb.MeasureLinksRequest, context: Context
    ) -> pb.MeasureLinksResponse:
        return pb.MeasureLinksResponse(links=await self._gateway.measure_links())

    async def LoadLoraAdapter(
        self, request: pb.LoadLoraAdapterRequest, context: Context
    ) -> pb.LoadLoraAdapterResponse:
        await self._gateway.models.load(request.lora_name, request.lora_path, request.load_inplace)
        return pb.LoadLoraAdapterResponse()

    async def UnloadLoraAdapter(
        self, request: pb.UnloadLoraAdapterRequest, context: Context
    ) -> pb.UnloadLoraAdapterResponse:
        await self._gateway.models.unload(request.lora_name)
        return pb.UnloadLoraAdapterResponse()


def _translate(request: pb.GenerateRequest | pb.PrepareRequest) -> GenerationRequest:
    return GenerationRequest(
        messages=request.messages,
        sampling=request.sampling,
        model=request.model,
        stop_strings=request.stop,
        n=request.n if request.HasField("n") else 1,
        cache_salt=request.cache_salt,
        tools=request.tools,
        tool_choice=request.tool_choice,
        parallel_tool_calls=request.parallel_tool_calls
        or not request.HasField("parallel_tool_calls"),
        separate_reasoning=False
        if request.reasoning_in_text
        else request.separate_reasoning or None,
        reasoning_effort=request.reasoning_effort,
        thinking_token_budget=(
            request.thinking_token_budget if request.HasField("thinking_token_budget") else None
        ),
        chat_template_kwargs=request.chat_template_kwargs,
        continue_final_message=request.continue_final_message,
        add_generation_prompt=(
            request.add_generation_prompt if request.HasField("add_generation_prompt") else None
        ),
        skip_special_tokens=request.skip_special_tokens
        or not request.HasField("skip_special_tokens"),
        mm_processor_kwargs=request.mm_processor_kwargs,
        repetition_detection=request.repetition_detection,
        field_confidence=request.field_confidence,
        raw_prompt=request.raw_prompt if request.HasField("raw_prompt") else None,
    )
