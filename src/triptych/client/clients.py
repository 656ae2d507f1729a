"""The blocking client and the asyncio client."""

import asyncio
import re
import sys
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, cast

from triptych import v1 as pb
from triptych.client.conversation import (
    Answer,
    Conversation,
    Detail,
    ImageInput,
    MediaInput,
    Options,
    embed_audio_request,
    embed_request,
    embed_video_request,
    generate_request,
)
from triptych.client.grpc_transport import AsyncGrpcTransport, GrpcTransport
from triptych.client.retrieval import (
    EmbeddingOptions,
    Input,
    ScoreOptions,
    embeddings_request,
    score_request,
)
from triptych.rpc.security import Metadata, Tls, bearer

if TYPE_CHECKING:
    from triptych.client.http_transport import AsyncHttpTransport, HttpTransport

DEFAULT_ADDRESS = "127.0.0.1:50051"
Reply = TypeVar("Reply")


def is_http(address: str) -> bool:
    return address.startswith(("http://", "https://"))


def _method(response_type: type) -> str:
    return response_type.__name__.removesuffix("Response")


def _metadata(key: Metadata, request_id: str | None = None) -> Metadata:
    metadata = key
    if request_id:
        metadata += (("x-request-id", re.sub("[^!-~]", "_", request_id[:128])),)
    if "opentelemetry.trace" in sys.modules:  # join the caller's trace
        from triptych.telemetry.tracing import trace_metadata

        metadata += trace_metadata()
    return metadata


class Client:
    """A blocking client for the gateway.

    `address` is its gRPC host:port, or the URL of its HTTP API.
    A failed call raises `TriptychError`. `timeout` is in seconds, for a whole answer.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        timeout: float | None = None,
        api_key: str | None = None,
        tls: Tls | None = None,
    ) -> None:
        self._key = bearer(api_key)
        self._transport: GrpcTransport | HttpTransport
        if is_http(address):
            from triptych.client import http_transport  # slow to import

            self._transport = http_transport.HttpTransport(address, timeout, tls)
        else:
            self._transport = GrpcTransport(address, timeout, tls)

    def stream(
        self, prompt: Conversation, **options: Unpack[Options]
    ) -> Generator[pb.GenerateResponse]:
        """Yield the answer as it is generated. Closing the generator cancels the request."""
        metadata = _metadata(self._key, options.pop("request_id", None))
        yield from self._transport.call("Generate", generate_request(prompt, options), metadata)

    def generate(self, prompt: Conversation, **options: Unpack[Options]) -> Answer:
        return Answer.join(list(self.stream(prompt, **options)))

    def embeddings(
        self, inputs: Sequence[Input], **options: Unpack[EmbeddingOptions]
    ) -> list[list[float]]:
        """An embedding model's vector for each input."""
        reply = self._call(embeddings_request(inputs, options), pb.EmbeddingsResponse)
        return [list(each.values) for each in reply.vectors]

    def score(
        self, query: Input, documents: Sequence[Input], **options: Unpack[ScoreOptions]
    ) -> list[float]:
        """How well each document matches the query, by a reranker or an embedding model."""
        return list(self._call(score_request(query, documents, options), pb.ScoreResponse).scores)

    def embed(
        self,
        image: ImageInput,
        detail: Detail = "auto",
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        model: str | None = None,
    ) -> bytes:
        """Encode an image, and return a safetensors file that can stand in for it."""
        return self._embed(embed_request(image, detail, mm_processor_kwargs), model)

    def embed_video(
        self,
        video: MediaInput,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        model: str | None = None,
    ) -> bytes:
        """As `embed`, for a file to give among `videos`."""
        return self._embed(embed_video_request(video, mm_processor_kwargs), model)

    def embed_audio(self, audio: MediaInput, model: str | None = None) -> bytes:
        """As `embed`, for a file to give among `audios`."""
        return self._embed(embed_audio_request(audio), model)

    def status(self) -> pb.StatusResponse:
        return self._call(pb.StatusRequest(), pb.StatusResponse)

    def measure_links(self) -> list[pb.Link]:
        return list(self._call(pb.MeasureLinksRequest(), pb.MeasureLinksResponse).links)

    def clear_caches(self) -> int:
        """Empty every worker's caches, and return how many workers there are."""
        return self._call(pb.ClearCachesRequest(), pb.ClearCachesResponse).workers

    def load_lora_adapter(self, name: str, path: str, load_inplace: bool = False) -> None:
        """Serve one more adapter. `path` is within the gateway's --allowed-lora-path."""
        request = pb.LoadLoraAdapterRequest(
            lora_name=name, lora_path=path, load_inplace=load_inplace
        )
        self._call(request, pb.LoadLoraAdapterResponse)

    def unload_lora_adapter(self, name: str) -> None:
        self._call(pb.UnloadLoraAdapterRequest(lora_name=name), pb.UnloadLoraAdapterResponse)

    def close(self) -> None:
        self._transport.close()

    def _embed(self, request: pb.EmbedRequest, model: str | None) -> bytes:
        request.model = model or ""
        return self._call(request, pb.EmbedResponse).safetensors

    def _call(self, request: object, kind: type[Reply]) -> Reply:
        [reply] = self._transport.call(_method(kind), request, _metadata(self._key))
        return cast(Reply, reply)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class AsyncClient:
    """The asyncio version of `Client`. Create it on the event loop that will use it."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        timeout: float | None = None,
        api_key: str | None = None,
        tls: Tls | None = None,
    ) -> None:
        self._key = bearer(api_key)
        self._transport: AsyncGrpcTransport | AsyncHttpTransport
        if is_http(address):
            from triptych.client import http_transport

            self._transport = http_transport.AsyncHttpTransport(address, timeout, tls)
        else:
            self._transport = AsyncGrpcTransport(address, timeout, tls)

    async def stream(
        self, prompt: Conversation, **options: Unpack[Options]
    ) -> AsyncGenerator[pb.GenerateResponse]:
        metadata = _metadata(self._key, options.pop("request_id", None))
        request = await asyncio.to_thread(generate_request, prompt, options)  # it reads files
        async with aclosing(self._transport.call("Generate", request, metadata)) as responses:
            async for response in responses:
                yield response

    async def generate(self, prompt: Conversation, **options: Unpack[Options]) -> Answer:
        return Answer.join([response async for response in self.stream(prompt, **options)])

    async def embeddings(
        self, inputs: Sequence[Input], **options: Unpack[EmbeddingOptions]
    ) -> list[list[float]]:
        reply = await self._call(embeddings_request(inputs, options), pb.EmbeddingsResponse)
        return [list(each.values) for each in reply.vectors]

    async def score(
        self, query: Input, documents: Sequence[Input], **options: Unpack[ScoreOptions]
    ) -> list[float]:
        reply = await self._call(score_request(query, documents, options), pb.ScoreResponse)
        return list(reply.scores)

    async def embed(
        self,
        image: ImageInput,
        detail: Detail = "auto",
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        model: str | None = None,
    ) -> bytes:
        request = await asyncio.to_thread(embed_request, image, detail, mm_processor_kwargs)
        return await self._embed(request, model)

    async def embed_video(
        self,
        video: MediaInput,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        model: str | None = None,
    ) -> bytes:
        request = await asyncio.to_thread(embed_video_request, video, mm_processor_kwargs)
        return await self._embed(request, model)

    async def embed_audio(self, audio: MediaInput, model: str | None = None) -> bytes:
        return await self._embed(await asyncio.to_thread(embed_audio_request, audio), model)

    async def status(self) -> pb.StatusResponse:
        return await self._call(pb.StatusRequest(), pb.StatusResponse)

    async def measure_links(self) -> list[pb.Link]:
        return list((await self._call(pb.MeasureLinksRequest(), pb.MeasureLinksResponse)).links)

    async def clear_caches(self) -> int:
        return (await self._call(pb.ClearCachesRequest(), pb.ClearCachesResponse)).workers

    async def load_lora_adapter(self, name: str, path: str, load_inplace: bool = False) -> None:
        request = pb.LoadLoraAdapterRequest(
            lora_name=name, lora_path=path, load_inplace=load_inplace
        )
        await self._call(request, pb.LoadLoraAdapterResponse)

    async def unload_lora_adapter(self, name: str) -> None:
        await self._call(pb.UnloadLoraAdapterRequest(lora_name=name), pb.UnloadLoraAdapterResponse)

    async def close(self) -> None:
        await self._transport.close()

    async def _embed(self, request: pb.EmbedRequest, model: str | None) -> bytes:
        request.model = model or ""
        return (await self._call(request, pb.EmbedResponse)).safetensors

    async def _call(self, request: object, kind: type[Reply]) -> Reply:
        replies = self._transport.call(_method(kind), request, _metadata(self._key))
        [reply] = [each async for each in replies]
        return cast(Reply, reply)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
