"""Races OpenAI-compatible vision-language servers on the same work, and prints a table.

    python benchmarks/race.py triptych=http://127.0.0.1:8000 other=http://127.0.0.1:8100

Start every server first, with the same model. Within each round the servers take turns, so a
machine whose speed drifts affects them alike. Each figure is the median over the rounds. The last
column compares the first server with the best of the others, and above 1 it is ahead.
"""

import argparse
import asyncio
import base64
import io
import json
import random
import statistics
import sys
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from enum import Enum
from itertools import pairwise
from typing import Any

import httpx
from PIL import Image
from skimage import data as sample_images

# The published tables were measured with these. A change makes new figures incomparable with them.
ROUNDS = 3
PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")
IMAGE_SIZE = (512, 512)
SMALLEST_CROP_SHARE = 0.75  # of the photograph's shorter side
CROP_MARGIN_PIXELS = 10  # so that even the largest crop can lie in many places
QUESTION = "Describe this image in detail."
FOLLOW_UP = "Which colours stand out?"
ESSAY = "Write a long history of the city of Rome."
SERIAL_NUMBERS = 10**6  # a prompt that opens with a random one misses every prefix cache
WARM_UP_TOKENS = 8
BRIEF_TOKENS = 4
DESCRIPTION_TOKENS = 32
STREAM_TOKENS = 64
INTERRUPTED_TOKENS = 96
CONCURRENT_REQUESTS = 8
INTERRUPTING_IMAGES = 3

SETTLE_SECONDS = 1.5  # a server may spin on after its last answer, and slow the next one's
TIMEOUT_SECONDS = 600
SHOWN_ERROR_CHARACTERS = 300

Json = dict[str, Any]


class RaceError(Exception):
    """A reason that the race cannot go on. The message names the server."""


class RaceFigure(Enum):
    """One line of the table. The value is its label."""

    PROMPT_TOKENS = "prompt tokens (must agree)"
    NEW_IMAGE = "new image, first token s"
    FOLLOW_UP = "follow-up turn, first token s"
    SAME_IMAGE = "same image in a new prompt, first token s"
    ONE_STREAM = "one stream, ms/token"
    IMAGE_THROUGHPUT = f"{CONCURRENT_REQUESTS} image requests, tokens/s"
    TEXT_THROUGHPUT = f"{CONCURRENT_REQUESTS} text requests, tokens/s"
    STALL = "longest stall beside images, s"


HIGHER_IS_BETTER = {RaceFigure.IMAGE_THROUGHPUT, RaceFigure.TEXT_THROUGHPUT}

Measurements = dict[RaceFigure, float]
Table = dict[RaceFigure, list[float]]  # each figure's value for each server, in the order given


@dataclass
class TimedReply:
    """A streamed answer, and when its parts came, in seconds after the request was sent."""

    text: str = ""
    usage: Json = field(default_factory=dict)
    text_arrivals: list[float] = field(default_factory=list)
    end: float = 0


@dataclass
class Contestant:
    """One server in the race, and the connection to it."""

    name: str
    http: httpx.AsyncClient
    model: str = ""

    def error(self, problem: str) -> RaceError:
        return RaceError(f"{self.name} at {self.http.base_url} {problem}")

    async def find_model(self) -> None:
        try:
            response = await self.http.get("/v1/models")
            await self._check_status(response)
            self.model = response.json()["data"][0]["id"]
        except httpx.HTTPError as error:
            raise self.error(f"cannot be reached: {error!r}. Start it first.") from None
        except (ValueError, LookupError, TypeError):
            raise self.error("lists no model at /v1/models") from None

    async def ask(
        self, messages: list[Json], tokens: int, text_began: asyncio.Event | None = None
    ) -> TimedReply:
        """Streams a greedy answer of exactly `tokens` tokens, so that all do equal work."""
        body = {
            "model": self.model,
            "messages": messages,
            "temperature": 0,
            "min_tokens": tokens,
            "max_tokens": tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        try:
            reply = await self._stream(body, text_began or asyncio.Event())
        except httpx.HTTPError as error:
            raise self.error(f"broke off a request: {error!r}") from None
        if reply.usage.get("completion_tokens") != tokens:
            raise self.error(f"was asked for {tokens} tokens, but its usage is {reply.usage}")
        if not reply.text_arrivals:
            raise self.error("answered with no text, so there is nothing to time")
        return reply

    async def _stream(self, body: Json, text_began: asyncio.Event) -> TimedReply:
        reply = TimedReply()
        start = time.perf_counter()
        async with self.http.stream("POST", "/v1/chat/completions", json=body) as response:
            await self._check_status(response)
            async for line in response.aiter_lines():
                if not line.startswith("data: {"):
                    continue
                event = json.loads(line.removeprefix("data: "))
                if "error" in event:
                    raise self.error(f"failed in mid-answer: {event['error']}")
                reply.usage = event.get("usage") or reply.usage
                for choice in event.get("choices", []):
                    if text := choice["delta"].get("content"):
                        reply.text += text
                        reply.text_arrivals.append(time.perf_counter() - start)
                        text_began.set()
        reply.end = time.perf_counter() - start
        return reply

    async def _check_status(self, response: httpx.Response) -> None:
        if not response.is_success:
            await response.aread()
            reason = response.text[:SHOWN_ERROR_CHARACTERS]
            raise self.error(f"answered {response.url.path} with {response.status_code}: {reason}")


# Prompts


def new_image(rng: random.Random) -> Json:
    """A random square of a photograph, which no cache has seen, to be read as one tile."""
    photograph = Image.fromarray(getattr(sample_images, rng.choice(PHOTOGRAPHS))())
    shorter_side = min(photograph.size)
    side = rng.randint(int(shorter_side * SMALLEST_CROP_SHARE), shorter_side - CROP_MARGIN_PIXELS)
    left = rng.randint(0, photograph.width - side)
    top = rng.randint(0, photograph.height - side)
    crop = photograph.crop((left, top, left + side, top + side))
    file = io.BytesIO()
    crop.resize(IMAGE_SIZE).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def user_message(*parts: Json | str) -> Json:
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": "user", "content": content}


def image_prompt(rng: random.Random) -> list[Json]:
    return [user_message(new_image(rng), QUESTION)]


def text_prompt(rng: random.Random) -> list[Json]:
    return [user_message(f"Essay {rng.randrange(SERIAL_NUMBERS)}. {ESSAY}")]


# Workloads


async def measure_latency(server: Contestant, rng: random.Random) -> Measurements:
    """One request at a time: a new image, two ways of coming back to it, and then plain text."""
    image = new_image(rng)
    question = user_message(image, QUESTION)
    first = await server.ask([question], DESCRIPTION_TOKENS)

    answer = {"role": "assistant", "content": first.text.strip()}
    follow_up = await server.ask([question, answer, user_message(FOLLOW_UP)], BRIEF_TOKENS)

    new_opening = f"Case {rng.randrange(SERIAL_NUMBERS)}."
    same_image = await server.ask([user_message(new_opening, image, QUESTION)], BRIEF_TOKENS)

    essay = await server.ask(text_prompt(rng), STREAM_TOKENS)
    decode_seconds = essay.end - essay.text_arrivals[0]
    return {
        RaceFigure.PROMPT_TOKENS: first.usage["prompt_tokens"],
        RaceFigure.NEW_IMAGE: first.text_arrivals[0],
        RaceFigure.FOLLOW_UP: follow_up.text_arrivals[0],
        RaceFigure.SAME_IMAGE: same_image.text_arrivals[0],
        RaceFigure.ONE_STREAM: 1000 * decode_seconds / (STREAM_TOKENS - 1),
    }


async def measure_throughput(server: Contestant, rng: random.Random) -> Measurements:
    """Several requests that start together, first with images and then without."""

    async def tokens_per_second(prompts: list[list[Json]]) -> float:
        start = time.perf_counter()
        await asyncio.gather(*(server.ask(prompt, STREAM_TOKENS) for prompt in prompts))
        return len(prompts) * STREAM_TOKENS / (time.perf_counter() - start)

    image_prompts = [image_prompt(rng) for _ in range(CONCURRENT_REQUESTS)]
    text_prompts = [text_prompt(rng) for _ in range(CONCURRENT_REQUESTS)]
    return {
        RaceFigure.IMAGE_THROUGHPUT: await tokens_per_second(image_prompts),
        RaceFigure.TEXT_THROUGHPUT: await tokens_per_second(text_prompts),
    }


async def measure_stall(server: Contestant, rng: random.Random) -> Measurements:
    """The longest pause in a running answer, when image requests arrive just after it begins."""
    image_prompts = [image_prompt(rng) for _ in range(INTERRUPTING_IMAGES)]
    text_began = asyncio.Event()

    async def interrupt() -> None:
        await text_began.wait()
        await asyncio.gather(*(server.ask(prompt, BRIEF_TOKENS) for prompt in image_prompts))

    essay, _ = await asyncio.gather(
        server.ask(text_prompt(rng), INTERRUPTED_TOKENS, text_began), interrupt()
    )
    pauses = [later - earlier for earlier, later in pairwise(essay.text_arrivals)]
    if not pauses:
        raise server.error("sent a whole answer in one piece, so its pauses cannot be seen")
    return {RaceFigure.STALL: max(pauses)}


WORKLOADS = (measure_latency, measure_throughput, measure_stall)


# The race


async def race(urls: dict[str, httpx.URL], rounds: int, seed: int) -> Table:
    async with AsyncExitStack() as connections:
        servers = []
        for name, url in urls.items():
            http = httpx.AsyncClient(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False)
            server = Contestant(name, await connections.enter_async_context(http))
            await server.find_model()
            servers.append(server)
        for server in servers:
            await server.ask(image_prompt(random.Random(seed)), WARM_UP_TOKENS)
        return await run_rounds(servers, rounds, seed)


async def run_rounds(servers: list[Contestant], rounds: int, seed: int) -> Table:
    samples: defaultdict[tuple[RaceFigure, str], list[float]] = defaultdict(list)
    for round_number in range(rounds):
        for workload in WORKLOADS:
            for server in servers:
                await asyncio.sleep(SETTLE_SECONDS)
                # Every server gets the same requests, and every round gets new ones.
                rng = random.Random(f"{seed} {round_number} {workload.__name__}")
                for figure, value in (await workload(server, rng)).items():
                    samples[figure, server.name].append(value)
    return {
        figure: [statistics.median(samples[figure, server.name]) for server in servers]
        for figure in RaceFigure
    }


def advantage(figure: RaceFigure, values: list[float]) -> float:
    """How many times better the first server is than the best of the others."""
    first, *others = values
    return first / max(others) if figure in HIGHER_IS_BETTER else min(others) / first


def print_table(names: list[str], table: Table) -> None:
    has_rivals = len(names) > 1
    headings = ["figure", *names, "advantage"] if has_rivals else ["figure", *names]
    print(f"| {' | '.join(headings)} |")
    print("|---" * len(headings) + "|")
    for figure, values in table.items():
        numbers = [*values, advantage(figure, values)] if has_rivals else values
        cells = [figure.value, *(f"{number:.3g}" for number in numbers)]
        print(f"| {' | '.join(cells)} |")


def named_url(argument: str) -> tuple[str, httpx.URL]:
    name, _, address = argument.partition("=")
    problem = f"{argument!r} is not NAME=URL, as in triptych=http://127.0.0.1:8000"
    try:
        url = httpx.URL(address)
    except httpx.InvalidURL:
        raise argparse.ArgumentTypeError(problem) from None
    if not name or url.scheme not in ("http", "https") or not url.host:
        raise argparse.ArgumentTypeError(problem)
    return name, url


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "servers", nargs="+", type=named_url, metavar="NAME=URL", help="a server, without its /v1"
    )
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="default: %(default)s")
    parser.add_argument(
        "--seed",
        type=int,
        default=time.time_ns(),
        help="picks the requests; new by default, since servers cache what they have seen",
    )
    arguments = parser.parse_args()
    urls = dict(arguments.servers)
    if len(urls) < len(arguments.servers):
        parser.error("each server needs a name of its own")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    try:
        table = asyncio.run(race(urls, arguments.rounds, arguments.seed))
    except RaceError as error:
        sys.exit(f"error: {error}")
    print_table(list(urls), table)


if __name__ == "__main__":
    main()
