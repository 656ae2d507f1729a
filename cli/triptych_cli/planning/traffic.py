"""The traffic that a fleet is planned for, and requests that are like it."""

import asyncio
import io
import itertools
import secrets
from dataclasses import dataclass

from PIL import Image, ImageChops

from triptych import v1 as pb
from triptych.client import AsyncClient
from triptych.client.conversation import Answer, Detail

WORD = " word"
CALIBRATION_WORDS = 32
NOISE_CELL_PIXELS = 8  # smoothed noise of this grain compresses about as a photograph does


@dataclass(frozen=True)
class Traffic:
    """A typical request, and how many come each second."""

    rate: float
    images: int
    image_size: tuple[int, int]
    detail: Detail
    prompt_tokens: int  # of text
    output_tokens: int


class SyntheticRequests:
    """Sends a whole request of the traffic, or only one stage's part of it. None hits a cache."""

    @classmethod
    async def calibrate(cls, client: AsyncClient, traffic: Traffic) -> "SyntheticRequests":
        """Learns how the model counts tokens. That also warms each stage up."""
        requests = cls(client, traffic)
        empty = await requests._count_tokens(WORD)
        longer = await requests._count_tokens(WORD * (1 + CALIBRATION_WORDS))
        requests._tokens_per_word = (longer - empty) / CALIBRATION_WORDS
        requests._template_tokens = empty
        first = await requests.send_whole(output_tokens=min(2, traffic.output_tokens))
        requests.prompt_tokens = first.usage.prompt_tokens
        return requests

    def __init__(self, client: AsyncClient, traffic: Traffic) -> None:
        self.traffic = traffic
        self.prompt_tokens = 0  # with its images
        self._client = client
        self._tokens_per_word = 1.0
        self._template_tokens = 0
        self._shared_salt = secrets.token_hex()
        self._image = _noise(traffic.image_size)
        self._shifts = itertools.count()

    async def send_whole(self, output_tokens: int = 0) -> Answer:
        traffic = self.traffic
        return await self._client.generate(
            self._text(traffic.prompt_tokens),
            images=[await asyncio.to_thread(self._new_image) for _ in range(traffic.images)],
            detail=traffic.detail,
            cache_salt=secrets.token_hex(),
            max_tokens=output_tokens or traffic.output_tokens,
            ignore_eos=True,
        )

    async def send_image(self) -> None:
        await self._client.embed(await asyncio.to_thread(self._new_image), self.traffic.detail)

    async def send_prompt(self) -> None:
        """Text stands in for the images' tokens, and one token of answer needs no decode."""
        await self._ask(self._text(self.prompt_tokens), secrets.token_hex(), tokens=1)

    async def send_answer(self, tokens: int) -> None:
        """The prompt is the same each time, so it is cached and needs next to no prefill."""
        await self._ask(self._text(self.prompt_tokens), self._shared_salt, tokens)

    async def _count_tokens(self, text: str) -> int:
        return (await self._ask(text, secrets.token_hex(), tokens=1)).usage.prompt_tokens

    async def _ask(self, text: str, salt: str, tokens: int) -> Answer:
        return await self._client.generate(
            text, cache_salt=salt, max_tokens=tokens, ignore_eos=True
        )

    def _text(self, tokens: int) -> str:
        return WORD * (1 + max(0, round((tokens - self._template_tokens) / self._tokens_per_word)))

    def _new_image(self) -> pb.Image:
        """The image, rolled by a new amount, so that each of its tiles is new."""
        rows, columns = divmod(next(self._shifts), self._image.width)
        file = io.BytesIO()
        ImageChops.offset(self._image, columns, rows).save(file, "JPEG")
        return pb.Image(data=file.getvalue(), no_store=True)


def _noise(size: tuple[int, int]) -> Image.Image:
    width, height = (side // NOISE_CELL_PIXELS + 1 for side in size)
    cells = Image.frombytes("RGB", (width, height), secrets.token_bytes(3 * width * height))
    return cells.resize(size)
