"""Finds what each stage can do, by loading it alone until it gets no faster."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial

from triptych.client import AsyncClient
from triptych.errors import Overloaded
from triptych.rpc.tasks import all_of
from triptych_cli.planning.traffic import SyntheticRequests
from triptych_cli.planning.workers import RunningWorkers

Send = Callable[[], Awaitable[object]]

WORTHWHILE_GAIN = 1.1  # of twice the concurrency
MOST_CONCURRENCY = 1024
ROUNDS = 10  # a round lasts at least this fraction of a probe's time
PROBE_ANSWER_TOKENS = 64  # a longer answer costs as much for each token, and takes longer to time


@dataclass(frozen=True)
class Round:
    """What a number of callers got, each sending again as soon as it was answered."""

    concurrency: int
    rate: float
    busy_share: float  # of the devices' time, in the stage's forward passes
    is_still_rising: bool = False  # time ran out before more callers stopped helping


@dataclass(frozen=True)
class StageCost:
    """What one request of the traffic takes of one stage."""

    seconds: float  # of one device that is kept full
    best: Round


class StageProbes:
    """The measurements of one stack. Each takes about `seconds`, or two rounds if that is more."""

    def __init__(
        self,
        client: AsyncClient,
        requests: SyntheticRequests,
        workers: RunningWorkers,
        seconds: float,
    ) -> None:
        self._client = client
        self._requests = requests
        self._workers = workers
        self._seconds = seconds

    async def encoder(self) -> StageCost:
        best = await self._saturate("encoder", self._requests.send_image)
        return self._cost("encoder", best, sends_per_request=self._requests.traffic.images)

    async def prefill(self) -> StageCost:
        best = await self._saturate("prefill", self._requests.send_prompt)
        return self._cost("prefill", best, sends_per_request=1)

    async def decode(self, token_target: float) -> StageCost:
        """A larger batch is cheaper, up to what the KV pools hold and `token_target` allows."""
        output_tokens = self._requests.traffic.output_tokens
        tokens = min(output_tokens, PROBE_ANSWER_TOKENS)
        # The probe's answers share their prompt's blocks, as real ones would not.
        pools = [info.capabilities.pool_tokens for info in self._workers.of("decode")]
        most_answers = sum(pool // (self._requests.prompt_tokens + output_tokens) for pool in pools)
        send = partial(self._requests.send_answer, tokens)
        await self._requests.send_answer(2)  # leaves the prompt in the caches
        best = await self._saturate("decode", send, most_answers, token_target * tokens)
        return self._cost("decode", best, sends_per_request=(output_tokens - 1) / (tokens - 1))

    async def whole(self, costs: dict[str, StageCost]) -> float:
        """The rate of whole requests, from enough callers to fill every stage."""
        concurrency = sum(cost.best.concurrency for cost in costs.values())
        return await _closed_loop(self._requests.send_whole, concurrency, self._seconds)

    def _cost(self, stage: str, best: Round, sends_per_request: float) -> StageCost:
        return StageCost(sends_per_request * len(self._workers.devices(stage)) / best.rate, best)

    async def _saturate(
        self,
        stage: str,
        send: Send,
        most_concurrency: int = MOST_CONCURRENCY,
        most_latency: float = math.inf,
    ) -> Round:
        """Doubles the callers until that gains little, or a limit is reached."""
        deadline = time.monotonic() + self._seconds
        best = await self._round(stage, send, len(self._workers.of(stage)))
        while (concurrency := min(2 * best.concurrency, most_concurrency)) > best.concurrency:
            try:
                latest = await self._round(stage, send, concurrency)
            except Overloaded:
                break
            if latest.concurrency / latest.rate > most_latency:
                break
            if latest.rate < best.rate * WORTHWHILE_GAIN:
                return max(best, latest, key=lambda each: each.rate)
            best = latest
            if time.monotonic() > deadline:
                return replace(best, is_still_rising=True)
        return best

    async def _round(self, stage: str, send: Send, concurrency: int) -> Round:
        before, started = await self._work_seconds(stage), time.monotonic()
        rate = await _closed_loop(send, concurrency, self._seconds / ROUNDS)
        device_seconds = (time.monotonic() - started) * len(self._workers.devices(stage))
        return Round(concurrency, rate, (await self._work_seconds(stage) - before) / device_seconds)

    async def _work_seconds(self, stage: str) -> float:
        return RunningWorkers(await self._client.status()).work_seconds(stage)


async def _closed_loop(send: Send, concurrency: int, seconds: float) -> float:
    """The sends a second of callers that each send at least once, and go on for `seconds`."""
    clock = asyncio.get_running_loop().time
    started = clock()

    async def call() -> int:
        count = 0
        while not count or clock() - started < seconds:
            await send()
            count += 1
        return count

    counts = await all_of(call() for _ in range(concurrency))
    return sum(counts) / (clock() - started)
