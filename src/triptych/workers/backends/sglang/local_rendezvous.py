"""The rendezvous of a worker that both prefills and decodes: one stream changes hands."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from triptych.errors import InvalidRequest, Unavailable
from triptych.runner.sampling.transcript import Token

Output = tuple[list[Token], int]
Stream = AsyncGenerator[Output]

WAIT_SECONDS = 300  # as long as SGLang's own rendezvous waits


@dataclass
class Room:
    sides: set[str] = field(default_factory=set)
    decode_waits: asyncio.Event = field(default_factory=asyncio.Event)
    offer: asyncio.Future[tuple[Output, Stream]] = field(default_factory=asyncio.Future)


class LocalRendezvous:
    def __init__(self) -> None:
        self._rooms: dict[int, Room] = {}

    async def give(self, number: int, stream: Stream) -> Output:
        """Prefill's side. Returns the first output, once decode has it and the rest."""
        with self._entered(number, "prefill") as room:
            try:
                async with _patience():
                    await room.decode_waits.wait()
                first = await anext(stream)
                if room.offer.done():
                    raise Unavailable("decode has left the rendezvous")
            except BaseException:
                await stream.aclose()
                raise
            room.offer.set_result((first, stream))
            return first

    async def take(self, number: int) -> Stream:
        """Decode's side."""
        with self._entered(number, "decode") as room:
            room.decode_waits.set()
            try:
                while not room.offer.done():
                    await asyncio.wait([room.offer], timeout=WAIT_SECONDS)
                    if not room.offer.done() and "prefill" not in room.sides:
                        raise Unavailable("prefill has not come to the rendezvous")
            except BaseException:
                if not room.offer.cancel():  # it came just as we were leaving
                    await room.offer.result()[1].aclose()
                raise
        first, stream = room.offer.result()
        async with aclosing(stream):
            yield first
            async for output in stream:
                yield output

    @contextmanager
    def _entered(self, number: int, side: str) -> Iterator[Room]:
        room = self._rooms.setdefault(number, Room())
        if side in room.sides:
            raise InvalidRequest("another call is already in that room")
        room.sides.add(side)
        try:
            yield room
        finally:
            room.sides.remove(side)
            if not room.sides:
                del self._rooms[number]


@asynccontextmanager
async def _patience() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(WAIT_SECONDS):
            yield
    except TimeoutError:
        raise Unavailable("decode has not come to the rendezvous") from None
