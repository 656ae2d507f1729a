"""Tells a stuck engine from a busy one, while the event loop runs on in both cases."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

Result = TypeVar("Result")

POLL_SECONDS = 1
STALLED_POLLS = 6  # counted, not timed, so that a process that was frozen starts afresh


class Activity(NamedTuple):
    """A sample of what a thread is doing. Two equal samples mean that it made no progress."""

    step: object  # changes with each piece of work
    cpu_seconds: float


ActivityProbe = Callable[[], Activity | None]  # None while there is nothing to do
WorkContext = Callable[[], AbstractContextManager[None]]  # entered for each piece of work


class WatchedThread(ThreadPoolExecutor):
    """A one-thread executor that can tell the watchdog what it is doing."""

    def __init__(
        self, name: str, initializer: Callable[[], None], work_context: WorkContext
    ) -> None:
        super().__init__(1, name, initializer=initializer)
        self._work_context = work_context
        self._running: tuple[object, int] | None = None  # the step, and the thread's clock

    def submit(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        def watched() -> Result:
            self._running = object(), time.pthread_getcpuclockid(threading.get_ident())
            try:
                with self._work_context():
                    return fn(*args, **kwargs)
            finally:
                self._running = None

        return super().submit(watched)

    def activity(self) -> Activity | None:
        running = self._running
        if running is None:
            return None
        step, cpu_clock = running
        return Activity(step, time.clock_gettime(cpu_clock))


class Watchdog:
    """The monitor of a worker's threads and engine.

    Work that uses no CPU is stalled, which makes the worker unhealthy until it moves again. One
    step that outlasts `step_seconds` ends the process.
    """

    def __init__(self, step_seconds: float, set_healthy: Callable[[bool], Awaitable[None]]) -> None:
        self._step_seconds = step_seconds
        self._set_healthy = set_healthy
        self._stalled: set[str] = set()

    @property
    def stall(self) -> str:
        """A description of what is stalled, or "" if nothing is."""
        return ", ".join(f"its {name} is stuck" for name in sorted(self._stalled))

    async def watch(self, name: str, probe: ActivityProbe) -> None:
        before = None
        polls_in_step = 0
        idle_polls = 0
        while True:
            await asyncio.sleep(POLL_SECONDS)
            now = probe()
            is_same_step = now and before and now.step == before.step
            polls_in_step = polls_in_step + 1 if is_same_step else 0
            idle_polls = idle_polls + 1 if now and now == before else 0
            before = now
            if polls_in_step * POLL_SECONDS >= self._step_seconds:
                raise RuntimeError(f"a step of the {name} outlasted --step-timeout-seconds")
            is_stalled = idle_polls >= STALLED_POLLS
            was_stalled = name in self._stalled
            if is_stalled != was_stalled:
                self._stalled ^= {name}  # add it, or remove it
                await self._set_healthy(not self._stalled)
