"""The blocking client and the asyncio client."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Generator, Mapping
from typing import Any, Self, Unpack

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
from triptych.rpc.calls import calling, open_blocking_channel, open_channel
from triptych.rpc.security import Tls, bearer

DEFAULT_ADDRESS = "127.0.0.1:50051"


class _CallOptions:
    """The timeout and metadata of a client's calls. Calling it gives a stub's keyword arguments."""

    def __init__(self, timeout: float | None, api_key: str | None) -> None:
        self._timeout = timeout
        self._metadata = bearer(api_key)

    def __call__(self) -> dict[str, Any]:
        metadata = self._metadata
        if "opentelemetry.trace" in sys.modules:  # join the caller's trace
            from triptych.telemetry.tracing import trace_metadata

            metadata += trace_metadata()
        return {"timeout": self._timeout, "metadata": metadata}


class Client:
    """A blocking client for the gateway.

    A failed call raises `TriptychError`. `timeout` is in seconds, for a whole answer.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        timeout: float | None = None,
        api_key: str | None = None,
        tls: Tls | None = None,
    ) -> None:
        self._options = _CallOptions(timeout, api_key)
        self._channel = open_blocking_channel(address, tls)
        self._gateway = pb.GatewayServiceStub(self._channel)

    def stream(
        self, prompt: Conversation, **options: Unpack[Options]
    ) -> Generator[pb.GenerateResponse]:
        """Yield the answer as it is generated. Closing the generator cancels the request."""
        call = self._gateway.Generate(generate_request(prompt, options), **self._options())
        try:
            with calling():
                yield from call
        finally:
            call.cancel()

    def generate(self, prompt: Conversation, **options: Unpack[Options]) -> Answer:
        return Answer.join(list(self.stream(prompt, **options)))

    def embed(
        self,
        image: ImageInput,
        detail: Detail = "auto",
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> bytes:
        """Encode an image, and return a safetensors file that can stand in for it."""
        return self._embed(embed_request(image, detail, mm_processor_kwargs))

    def embed_video(
        self, video: MediaInput, mm_processor_kwargs: Mapping[str, Any] | None = None
    ) -> bytes:
        """As `embed`, for a file to give among `videos`."""
        return self._embed(embed_video_request(video, mm_processor_kwargs))

    def embed_audio(self, audio: MediaInput) -> bytes:
        """As `embed`, for a file to give among `audios`."""
        return self._embed(embed_audio_request(audio))

    def _embed(self, request: pb.EmbedRequest) -> bytes:
        with calling():
            return self._gateway.Embed(request, **self._options()).safetensors

    def status(self) -> pb.StatusResponse:
        with calling():
            return self._gateway.Status(pb.StatusRequest(), **self._options())

    def measure_links(self) -> list[pb.Link]:
        with calling():
            request = pb.MeasureLinksRequest()
            return list(self._gateway.MeasureLinks(request, **self._options()).links)

    def clear_caches(self) -> int:
        """Empty every worker's caches, and return how many workers there are."""
        with calling():
            return self._gateway.ClearCaches(pb.ClearCachesRequest(), **self._options()).workers

    def close(self) -> None:
        self._channel.close()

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
        self._options = _CallOptions(timeout, api_key)
        self._channel = open_channel(address, tls)
        self._gateway = pb.GatewayServiceStub(self._channel)

    async def stream(
        self, prompt: Conversation, **options: Unpack[Options]
    ) -> AsyncGenerator[pb.GenerateResponse]:
        request = await asyncio.to_thread(generate_request, prompt, options)  # it reads files
        call = self._gateway.Generate(request, **self._options())
        try:
            with calling():
                async for response in call:
                    yield response
        finally:
            call.cancel()

    async def generate(self, prompt: Conversation, **options: Unpack[Options]) -> Answer:
        return Answer.join([response async for response in self.stream(prompt, **options)])

    async def embed(
        self,
        image: ImageInput,
        detail: Detail = "auto",
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> bytes:
        request = await asyncio.to_thread(embed_request, image, detail, mm_processor_kwargs)
        return await self._embed(request)

    async def embed_video(
        self, video: MediaInput, mm_processor_kwargs: Mapping[str, Any] | None = None
    ) -> bytes:
        request = await asyncio.to_thread(embed_video_request, video, mm_processor_kwargs)
        return await self._embed(request)

    async def embed_audio(self, audio: MediaInput) -> bytes:
        return await self._embed(await asyncio.to_thread(embed_audio_request, audio))

    async def _embed(self, request: pb.EmbedRequest) -> bytes:
        with calling():
            return (await self._gateway.Embed(request, **self._options())).safetensors

    async def status(self) -> pb.StatusResponse:
        with calling():
            return await self._gateway.Status(pb.StatusRequest(), **self._options())

    async def measure_links(self) -> list[pb.Link]:
        with calling():
            request = pb.MeasureLinksRequest()
            return list((await self._gateway.MeasureLinks(request, **self._options())).links)

    async def clear_caches(self) -> int:
        with calling():
            request = pb.ClearCachesRequest()
            return (await self._gateway.ClearCaches(request, **self._options())).workers

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
