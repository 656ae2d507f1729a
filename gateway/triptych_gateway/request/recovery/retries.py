"""Runs a request's stages again after a failure, until it is answered or has to be given up."""

import asyncio
import hashlib
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import replace

from triptych import v1 as pb
from triptych.errors import (
    Abandoned,
    CacheMiss,
    Cancelled,
    DeadlineExceeded,
    InvalidRequest,
    NotFound,
    Overloaded,
    TriptychError,
    Unavailable,
)
from triptych.protocol.names import stage_name
from triptych.settings import FrontSettings
from triptych.telemetry.tracing import span
from triptych_gateway.fleet.replica import Replica
from triptych_gateway.fleet.session import cancel_if_any_lost
from triptych_gateway.fleet.worker_client import WorkerClient
from triptych_gateway.request.attempt import ActiveRequest, Attempt
from triptych_gateway.routing.broken_links import BrokenLinks
from triptych_gateway.routing.router import Router

logger = logging.getLogger(__name__)

# What a worker says when a peer is lost, a lease has gone with it, or it is full or stopping.
TRANSIENT_ERRORS = (Unavailable, NotFound, DeadlineExceeded, Cancelled, Overloaded)
FIRST_PAUSE_SECONDS = 0.05
LONGEST_PAUSE_SECONDS = 2
BAN_SECONDS = 60


class Bans:
    """The prompts that were lately given up, each with the reason."""

    def __init__(self) -> None:
        self._reasons: dict[bytes, str] = {}

    def add(self, prompt: pb.Prompt, reason: str) -> None:
        key = _identify(prompt)
        self._reasons[key] = reason
        asyncio.get_running_loop().call_later(BAN_SECONDS, self._reasons.pop, key, None)

    def check(self, prompt: pb.Prompt) -> None:
        if not self._reasons:  # as nearly always, which saves hashing the prompt
            return
        if reason := self._reasons.get(_identify(prompt)):
            raise Abandoned(f"the same request was given up under {BAN_SECONDS} s ago: {reason}")


def _identify(prompt: pb.Prompt) -> bytes:
    return hashlib.sha256(prompt.SerializeToString()).digest()  # with the images' keys


class Recovery:
    """The retry loop around the stages. Each attempt carries on from what the client has had."""

    def __init__(self, router: Router, settings: FrontSettings) -> None:
        self._router = router
        self._settings = settings
        self._bans = Bans()

    async def run(
        self, request: ActiveRequest, run_stages: Callable[[Attempt], Awaitable[None]]
    ) -> None:
        prompt = request.prepared.prompt
        self._bans.check(prompt)
        budget = RetryBudget(prompt, self._settings, self._bans, self._router.broken_links)
        needs = request.prepared.needs
        is_first = True
        while unfinished := [answer for answer in request.answers if not answer.finish_reason]:
            with span("await workers"):
                placement = await self._router.place(prompt, needs, budget.failures)
            request.stats.model = placement.group.leader.model
            try:
                await run_stages(Attempt(request, unfinished, placement, is_first, budget.reset))
            except TriptychError as error:
                has_begun = any(answer.token_ids for answer in request.answers)
                if has_begun:
                    needs = replace(needs, model=placement.group.leader.model)
                request.stats.record_failed_attempt()
                with span("await workers"):
                    await budget.wait_or_raise(error, placement.workers, has_begun)
                request.stats.record_retry()
                is_first = False
        for answer in request.answers:  # a failure may have come just after one's last token
            await answer.end()


class RetryBudget:
    """What one request may still lose: a number of crashed workers, and a time for other faults."""

    def __init__(
        self, prompt: pb.Prompt, settings: FrontSettings, bans: Bans, broken_links: BrokenLinks
    ) -> None:
        self.failures: Counter[Replica] = Counter()  # the next attempt prefers other workers
        self._prompt = prompt
        self._settings = settings
        self._bans = bans
        self._broken_links = broken_links
        self._crashes: Counter[str] = Counter()  # by stage
        self.reset()

    def reset(self) -> None:
        """Restarts the clock and the back-off. Crashes stay counted."""
        self._failing_since: float | None = None
        self._pause_seconds = FIRST_PAUSE_SECONDS

    async def wait_or_raise(
        self, error: TriptychError, workers: Collection[WorkerClient], has_begun: bool
    ) -> None:
        """Returns when the next attempt may start, or raises what the client is to be told."""
        # Before the first token, the client can still be told to come back later.
        if isinstance(error, InvalidRequest) or (isinstance(error, Overloaded) and not has_begun):
            raise error
        if isinstance(error, CacheMiss):  # nobody's fault, and the next attempt takes no shortcut
            return
        lost = await _find_lost(workers)
        if not lost and not isinstance(error, TRANSIENT_ERRORS):
            raise error
        self.failures.update(worker.replica for worker in lost or workers)
        if lost:
            self._count_crashes(lost, error)
            self.reset()
        else:
            self._broken_links.learn_from(error, workers)
            await self._back_off(error)
        logger.info("trying again after %s", error)

    def _count_crashes(self, lost: list[WorkerClient], error: TriptychError) -> None:
        stages = {stage_name(worker.replica.stage) for worker in lost if worker.session.crashed}
        self._crashes.update(stages)
        for stage, count in self._crashes.items():
            if count > self._settings.max_retries:
                reason = f"{count} {stage} workers were lost while they held it (--max-retries)"
                if count > 1:  # one crash says little about the request
                    self._bans.add(self._prompt, reason)
                raise Abandoned(f"the request was given up: {reason}. The last was {error}")

    async def _back_off(self, error: TriptychError) -> None:
        limit = self._settings.recovery_seconds
        self._failing_since = self._failing_since or time.monotonic()
        if time.monotonic() - self._failing_since >= limit:
            raise Unavailable(f"still failing after {limit:g} s (--recovery-seconds): {error}")
        await asyncio.sleep(self._pause_seconds)
        self._pause_seconds = min(2 * self._pause_seconds, LONGEST_PAUSE_SECONDS)


async def _find_lost(workers: Collection[WorkerClient]) -> list[WorkerClient]:
    """Polls the workers, since an error can outrun the news of a death, or come from a peer."""
    # Only until one is known to be lost: a frozen worker would take its full time again.
    with suppress(Unavailable):
        async with cancel_if_any_lost(worker.session for worker in workers):
            await asyncio.gather(*(worker.replica.refresh() for worker in workers))
    return [worker for worker in workers if worker.session.has_ended]
