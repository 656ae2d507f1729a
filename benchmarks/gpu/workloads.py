"""The work that each row of the table times."""

import asyncio
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from benchmarks.gpu.floors import Floors
from benchmarks.gpu.prompts import Prompts, Size
from benchmarks.gpu.servers import Reply, Server, ServerError, has_text, parse_event
from triptych.rpc.tasks import all_of, first_of
from triptych_cli.planning.workers import RunningWorkers

SCREEN, PHONE, SQUARE = (1280, 720), (4032, 3024), (640, 640)
ROUNDS = 3  # after one that is not counted
QUESTION_TOKENS = 100
BRIEF_TOKENS = 2
STREAM_TOKENS = 256
ENDLESS_TOKENS = 20_000
SETTLING_EVENTS = 8  # so that the hand-off to decode is not taken for a pause
LONGEST_TOKEN_CHARACTERS = 16  # on average, even in a random answer


@dataclass(frozen=True)
class Figure:
    """How long some work took, and how long it had to."""

    seconds: float
    floor: float | None = None
    tokens: int = 0  # of a throughput, which is shown as a rate


@dataclass(frozen=True)
class Workloads:
    """Each method times one kind of work on `server`. `scale` shrinks every count and size."""

    server: Server
    prompts: Prompts
    floors: Floors
    scale: float

    async def one_stream(self, context: int) -> Figure:
        """The time between an answer's tokens."""
        replies = await self._in_turn(context, self._count(STREAM_TOKENS))
        mean_context = replies[0].prompt_tokens + replies[0].tokens / 2
        seconds = statistics.median(each.token_seconds for each in replies)
        return Figure(seconds, self.floors.token(mean_context))

    async def prefill(self, tokens: int) -> Figure:
        replies = await self._in_turn(tokens, BRIEF_TOKENS)
        return Figure(_first_token_seconds(replies), self.floors.prefill(replies[0].prompt_tokens))

    async def photograph(self, size: Size) -> Figure:
        """The first token of a question about a photograph."""
        replies = await self._in_turn(QUESTION_TOKENS, BRIEF_TOKENS, [size])
        floor = self._tower_floor(size) + self.floors.prefill(replies[0].prompt_tokens)
        return Figure(_first_token_seconds(replies), floor)

    async def tower(self, size: Size) -> Figure:
        """By the encoder's own clock, which runs until the device has finished."""
        clock = []
        for _ in range(1 + ROUNDS):
            await self._ask_all([self._body(QUESTION_TOKENS, BRIEF_TOKENS, [size])], BRIEF_TOKENS)
            clock.append(RunningWorkers(await self.server.status()).work_seconds("encoder"))
        seconds = statistics.median(later - earlier for earlier, later in pairwise(clock))
        return Figure(seconds, self._tower_floor(size))

    async def streams(self, count: int, **options: Any) -> Figure:
        """From the first request to the last token, so the floor includes their prompts."""
        count, tokens = self._count(count), self._count(2 * STREAM_TOKENS)
        # The first round may compile kernels for these options.
        await self._at_once(count, BRIEF_TOKENS, **options)
        seconds, replies = await self._at_once(count, tokens, **options)
        prompt = replies[0].prompt_tokens
        floor = self.floors.prefill(prompt, count)
        floor += sum(self.floors.token(prompt + step, count) for step in range(1, tokens))
        return Figure(seconds, floor, count * tokens)

    async def streams_with_a_schema(self, count: int) -> Figure:
        """The schema asks for more text than fits, so every answer runs to its limit."""
        length = self._count(2 * STREAM_TOKENS) * LONGEST_TOKEN_CHARACTERS
        text = {"type": "string", "minLength": length}
        schema = {"type": "object", "properties": {"text": text}, "required": ["text"]}
        form = {"type": "json_schema", "json_schema": {"name": "essay", "schema": schema}}
        return await self.streams(count, response_format=form, ignore_eos=False)

    async def image_requests(self, count: int, images: Sequence[Size]) -> Figure:
        """From the first request to the last token, with all sent at once."""
        seconds, _ = await self._at_once(self._count(count), self._count(STREAM_TOKENS), images)
        return Figure(seconds)

    async def longest_pause(self, photographs: int) -> Figure:
        """In a running answer, while phone photographs are read."""
        bodies = [self._body(QUESTION_TOKENS, BRIEF_TOKENS, [PHONE]) for _ in range(photographs)]
        essay = self._body(QUESTION_TOKENS, ENDLESS_TOKENS, [])
        arrivals: list[float] = []
        arrived = asyncio.Event()

        async def listen() -> None:
            async for line in self.server.lines(essay):
                if has_text(parse_event(line)):
                    arrivals.append(time.perf_counter())
                    arrived.set()
            raise ServerError("its answer ended before the photographs were read")

        async def next_text() -> None:
            arrived.clear()
            await arrived.wait()

        async def interrupt() -> None:
            for _ in range(SETTLING_EVENTS):
                await next_text()
            del arrivals[:-1]
            await self._ask_all(bodies, BRIEF_TOKENS)
            await next_text()  # or a pause that is still going on would be missed

        await first_of([listen(), interrupt()])
        return Figure(max(later - earlier for earlier, later in pairwise(arrivals)))

    async def _in_turn(self, text: int, tokens: int, images: Sequence[Size] = ()) -> list[Reply]:
        bodies = [self._body(text, tokens, images) for _ in range(1 + ROUNDS)]
        replies = [reply for body in bodies for reply in await self._ask_all([body], tokens)]
        return replies[1:]

    async def _at_once(
        self, count: int, tokens: int, images: Sequence[Size] = (), **options: Any
    ) -> tuple[float, list[Reply]]:
        bodies = [self._body(QUESTION_TOKENS, tokens, images, **options) for _ in range(count)]
        started = time.perf_counter()
        replies = await self._ask_all(bodies, tokens)
        return max(each.arrivals[-1] for each in replies) - started, replies

    async def _ask_all(self, bodies: list[bytes], tokens: int) -> list[Reply]:
        replies = await all_of(self.server.ask(body) for body in bodies)
        for reply in replies:
            if reply.tokens != tokens:
                raise ServerError(f"it gave {reply.tokens} tokens where {tokens} were asked for")
        return replies

    def _body(self, text: int, tokens: int, images: Sequence[Size], **options: Any) -> bytes:
        sizes = [self._size(each) for each in images]
        return self.prompts.body(self._count(text), tokens, sizes, **options)

    def _tower_floor(self, size: Size) -> float:
        return self.floors.tower(self.prompts.patches(self._size(size)))

    def _count(self, count: int) -> int:
        return max(2, round(count * self.scale))

    def _size(self, size: Size) -> Size:
        """Its area shrinks as the counts do."""
        width, height = (round(side * self.scale**0.5) for side in size)
        return width, height


def _first_token_seconds(replies: list[Reply]) -> float:
    return statistics.median(each.first_token_seconds for each in replies)
