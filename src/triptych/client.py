"""Clients for the gateway. They need neither torch nor Pillow.

with Client() as client:
    print(client.generate("What is this?", images=["cat.jpg"]).text)
"""

import asyncio
import io
import os
import sys
from collections.abc import AsyncGenerator, Generator, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self, TypeAlias, TypedDict, Unpack

import grpc

from triptych import v1 as pb
from triptych.names import finish_name
from triptych.serving.calls import CHANNEL_OPTIONS, calling

if TYPE_CHECKING:
    from PIL.Image import Image

DEFAULT_ADDRESS = "127.0.0.1:50051"

ImageInput: TypeAlias = "str | os.PathLike[str] | bytes | Image"
Conversation: TypeAlias = str | Sequence[pb.Message]
Detail = Literal["auto", "low", "high"]


class Options(TypedDict, total=False):
    """`images` and their `detail` go with a prompt given as text. The rest is `Sampling`."""

    images: Iterable[ImageInput]
    detail: Detail
    max_tokens: int | None
    min_tokens: int | None
    ignore_eos: bool | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None
    repetition_penalty: float | None


@dataclass(frozen=True)
class Answer:
    text: str
    token_ids: list[int]
    finish_reason: str  # "stop" or "length"
    usage: pb.Usage
    timings: pb.Timings

    @classmethod
    def join(cls, responses: Sequence[pb.GenerateResponse]) -> Self:
        last = responses[-1]
        return cls(
            text="".join(response.text for response in responses),
            token_ids=[token.id for response in responses for token in response.tokens],
            finish_reason=finish_name(last.finish_reason),
            usage=last.usage,
            timings=last.timings,
        )


def message(
    role: Literal["system", "user", "assistant"],
    text: str,
    images: Iterable[ImageInput] = (),
    detail: Detail = "auto",
) -> pb.Message:
    """One turn of a conversation, with its images before its text."""
    if isinstance(images, str | bytes | os.PathLike):
        raise TypeError("images must be a list")
    if detail not in ("auto", "low", "high"):
        raise ValueError(f"detail must be auto, low or high, not {detail!r}")
    parts = [pb.Part(image=_image(image)) for image in images]
    if detail == "low":
        for part in parts:
            part.image.detail = pb.IMAGE_DETAIL_LOW
    return pb.Message(
        role=pb.Role.Value(f"ROLE_{role.upper()}"), parts=[*parts, pb.Part(text=text)]
    )


class Client:
    """A failed call raises `TriptychError`. `timeout` is in seconds, for a whole answer."""

    def __init__(self, address: str = DEFAULT_ADDRESS, timeout: float | None = None) -> None:
        self._channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self._gateway = pb.GatewayServiceStub(self._channel)
        self._timeout = timeout

    def stream(
        self, prompt: Conversation, **options: Unpack[Options]
    ) -> Generator[pb.GenerateResponse]:
        call = self._gateway.Generate(
            _request(prompt, options), timeout=self._timeout, metadata=_trace_metadata()
        )
        try:
            with calling():
                yield from call
        finally:
            call.cancel()

    def generate(self, prompt: Conversation, **options: Unpack[Options]) -> Answer:
        return Answer.join(list(self.stream(prompt, **options)))

    def status(self) -> pb.StatusResponse:
        with calling():
            return self._gateway.Status(pb.StatusRequest(), timeout=self._timeout)

    def measure_links(self) -> list[pb.Link]:
        with calling():
            request = pb.MeasureLinksRequest()
            return list(self._gateway.MeasureLinks(request, timeout=self._timeout).links)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class AsyncClient:
    """`Client` for asyncio. Create it on the event loop that will use it."""

    def __init__(self, address: str = DEFAULT_ADDRESS, timeout: float | None = None) -> None:
        self._channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        self._gateway = pb.GatewayServiceStub(self._channel)
        self._timeout = timeout

    async def stream(
        self, prompt: Conversation, **options: Unpack[Options]
    ) -> AsyncGenerator[pb.GenerateResponse]:
        request = await asyncio.to_thread(_request, prompt, options)  # it reads files
        call = self._gateway.Generate(request, timeout=self._timeout, metadata=_trace_metadata())
        try:
            with calling():
                async for response in call:
                    yield response
        finally:
            call.cancel()

    async def generate(self, prompt: Conversation, **options: Unpack[Options]) -> Answer:
        return Answer.join([response async for response in self.stream(prompt, **options)])

    async def status(self) -> pb.StatusResponse:
        with calling():
            return await self._gateway.Status(pb.StatusRequest(), timeout=self._timeout)

    async def measure_links(self) -> list[pb.Link]:
        with calling():
            request = pb.MeasureLinksRequest()
            return list((await self._gateway.MeasureLinks(request, timeout=self._timeout)).links)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()


def _trace_metadata() -> tuple[tuple[str, str], ...]:
    """Join the caller's trace, if the caller uses OpenTelemetry."""
    if "opentelemetry.trace" not in sys.modules:
        return ()
    from triptych.telemetry.tracing import trace_metadata

    return trace_metadata()


def _request(prompt: Conversation, options: Options) -> pb.GenerateRequest:
    if isinstance(prompt, str):
        prompt = [message("user", prompt, options.get("images", ()), options.get("detail", "auto"))]
    elif "images" in options or "detail" in options:
        raise TypeError("in a conversation, give images and detail to message()")
    sampling = {name: value for name, value in options.items() if name not in ("images", "detail")}
    return pb.GenerateRequest(messages=prompt, sampling=pb.Sampling(**sampling))  # type: ignore[arg-type]


def _image(image: ImageInput) -> pb.Image:
    if isinstance(image, bytes):
        return pb.Image(data=image)
    if isinstance(image, str) and image.lower().startswith(("data:", "http://", "https://")):
        return pb.Image(url=image)
    if isinstance(image, str | os.PathLike):
        return pb.Image(data=Path(image).expanduser().read_bytes())
    if image.mode == "HSV":  # no file format holds it
        image = image.convert("RGB")
    file = io.BytesIO()
    # Both formats are lossless, and the EXIF keeps a photograph upright.
    fits_png = image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
    image.save(file, "PNG" if fits_png else "TIFF", exif=image.getexif(), compress_level=1)
    return pb.Image(data=file.getvalue())
