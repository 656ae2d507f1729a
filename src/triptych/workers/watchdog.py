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
    step: object  # changes with each piece of work
    cpu_seconds: float


Probe = Callable[[], Activity | None]  # None while there is nothing to do
Around = Callable[[], AbstractContextManager[None]]  # entered for each piece of work


class WatchedThread(ThreadPoolExecutor):
    def __init__(self, name: str, initializer: Callable[[], None], around: Around) -> None:
        super().__init__(1, name, initializer=initializer)
        self._around = around
        self._running: tuple[object, int] | None = None  # the step, and the thread's clock

    def submit(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        def watched() -> Result:
            self._running = object(), time.pthread_getcpuclockid(threading.get_ident())
            try:
                with self._around():
                    return fn(*args, **kwargs)
            finally:
                self._running = None

        return super().submit(watched)

    def activity(self) -> Activity | None:
        running = self._running
        return running and Activity(running[0], time.clock_gettime(running[1]))


class Watchdog:
    """Work that uses no CPU is stalled. One step that outlasts the limit ends the process."""

    def __init__(self, step_seconds: float, report: Callable[[bool], Awaitable[None]]) -> None:
        self._step_seconds = step_seconds
        self._report = report
        self._stalled: set[str] = set()

    @property
    def stall(self) -> str:
        return ", ".join(f"its {name} is stuck" for name in sorted(self._stalled))

    async def watch(self, name: str, probe: Probe) -> None:
        before, same_step, no_progress = None, 0, 0
        while True:
            await asyncio.sleep(POLL_SECONDS)
            now = probe()
            same_step = same_step + 1 if now and before and now.step == before.step else 0
            no_progress = no_progress + 1 if now and now == before else 0
            before = now
            if same_step * POLL_SECONDS >= self._step_seconds:
                raise RuntimeError(f"a step of the {name} outlasted --step-timeout-seconds")
            if (no_progress >= STALLED_POLLS) != (name in self._stalled):
                self._stalled ^= {name}
                await self._report(not self._stalled)
