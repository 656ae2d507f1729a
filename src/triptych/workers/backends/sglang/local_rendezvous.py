"""The rendezvous of a worker that both prefills and decodes: one stream changes hands."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from triptych.errors import InvalidRequest, Unavailable
from triptych.runner.sampling.transcript import Token

Output = tuple[list[Token], int]  # the new tokens, and the count of cached prompt tokens
Stream = AsyncGenerator[Output]

WAIT_SECONDS = 300  # as long as SGLang's own rendezvous waits


@dataclass
class RendezvousState:
    """The state of one rendezvous: which calls have come, and the stream that prefill offers."""

    sides: set[str] = field(default_factory=set)
    decode_waits: asyncio.Event = field(default_factory=asyncio.Event)
    offer: asyncio.Future[tuple[Output, Stream]] = field(default_factory=asyncio.Future)


class LocalRendezvous:
    """A table in which a Prefill call and a Decode call of one process meet by rendezvous id."""

    def __init__(self) -> None:
        self._states: dict[int, RendezvousState] = {}

    async def give(self, rendezvous_id: int, stream: Stream) -> Output:
        """Offer prefill's stream to decode.

        Returns the first output, once decode has been offered it and the rest.
        """
        with self._entered(rendezvous_id, "prefill") as state:
            try:
                async with _decode_timeout():
                    await state.decode_waits.wait()
                first = await anext(stream)
                if state.offer.done():
                    raise Unavailable("decode has left the rendezvous")
            except BaseException:
                await stream.aclose()
                raise
            state.offer.set_result((first, stream))
            return first

    async def take(self, rendezvous_id: int) -> Stream:
        """Wait for prefill's stream, and yield all of it, the first output included."""
        with self._entered(rendezvous_id, "decode") as state:
            state.decode_waits.set()
            try:
                while not state.offer.done():
                    await asyncio.wait([state.offer], timeout=WAIT_SECONDS)
                    if not state.offer.done() and "prefill" not in state.sides:
                        raise Unavailable("prefill has not come to the rendezvous")
            except BaseException:
                if not state.offer.cancel():  # it came just as we were leaving
                    _, stream = state.offer.result()
                    await stream.aclose()
                raise
        first, stream = state.offer.result()
        async with aclosing(stream):
            yield first
            async for output in stream:
                yield output

    @contextmanager
    def _entered(self, rendezvous_id: int, side: str) -> Iterator[RendezvousState]:
        state = self._states.setdefault(rendezvous_id, RendezvousState())
        if side in state.sides:
            raise InvalidRequest("another call is already in that room")
        state.sides.add(side)
        try:
            yield state
        finally:
            state.sides.remove(side)
            if not state.sides:
                del self._states[rendezvous_id]


@asynccontextmanager
async def _decode_timeout() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(WAIT_SECONDS):
            yield
    except TimeoutError:
        raise Unavailable("decode has not come to the rendezvous") from None
