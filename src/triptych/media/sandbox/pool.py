"""Runs the readers of complex files in child processes, which can be killed.

A damaged file can make such a reader loop, crash or fill memory. Only its own request then fails.
One crash breaks the whole of a `concurrent.futures` pool, and `anyio.to_process` cannot send a
call to the process that has its file open.
"""

import asyncio
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from triptych.errors import InvalidRequest, TriptychError, Unavailable
from triptych.media.sandbox import script
from triptych.media.sandbox.process import ReaderCrashed, ReaderLost, ReaderProcess

Result = TypeVar("Result")

MOST_PROCESSES = 16  # twice what one request takes, so that one that hangs leaves some for others
IDLE_SECONDS = 60
MOST_ATTEMPTS = 4  # for one call. Its file is blamed for the second crash.
WATCH_SECONDS = 0.1
QUICK_CALL_SECONDS = 0.2  # of processor time, after which a call gives way to others
STALL_SECONDS = 10  # a reader that does no work for this long is replaced


class ReaderPool:
    """A service's reader processes. They start when needed, and end after a minute unused."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._idle: dict[ReaderProcess, asyncio.TimerHandle] = {}  # each with its end
        self._busy = 0
        self._vacancies = asyncio.Semaphore(MOST_PROCESSES)
        self._threads = ThreadPoolExecutor(MOST_PROCESSES, "readers")

    async def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call a module's function in a child process, which is killed if this is cancelled.

        The child imports that module, so keep it light. Arguments and results travel as pickles.
        """
        result: Result = await self.run(None, function, arguments)
        return result

    async def run(
        self, file: "ReaderFile | None", function: script.Call, arguments: tuple[Any, ...]
    ) -> Any:
        crashes = 0
        async with self._vacancies:
            for _ in range(MOST_ATTEMPTS):
                try:
                    return await self._attempt(file, function, arguments)
                except (ReaderLost, OSError) as error:
                    cause = str(error)
                    crashes += isinstance(error, ReaderCrashed)
                if crashes == 2:
                    raise InvalidRequest(f"it crashed its reader twice, with {cause}")
        raise Unavailable(f"no reader could be kept running: {cause}")

    async def _attempt(
        self, file: "ReaderFile | None", function: script.Call, arguments: tuple[Any, ...]
    ) -> Any:
        token, loop = file and file.token, asyncio.get_running_loop()
        process = self._idle_process(token)
        process = process or await loop.run_in_executor(self._threads, ReaderProcess)
        if file and process.open_file is not token:
            function = (file.reader, file.data, function)
        self._busy += 1
        try:
            if not process.is_ready:
                await self._watch(process, process.wait_until_ready)
            call = partial(process.call, function, arguments, self._timeout_seconds)
            outcome = await self._watch(process, call)
        except BaseException:
            process.kill()
            raise
        finally:
            self._busy -= 1
        process.open_file = token
        if isinstance(outcome, TriptychError) or not file:
            process.close_file()
        self._idle[process] = loop.call_later(IDLE_SECONDS, self._retire, process)
        if isinstance(outcome, TriptychError):
            raise TriptychError.with_code(outcome.code, str(outcome), outcome.cause)
        return outcome

    def close_file(self, token: object) -> None:
        for process in self._idle:
            if process.open_file is token:
                process.close_file()

    def _idle_process(self, token: object) -> ReaderProcess | None:
        """One that has the file open, or else none open. Only a full pool closes another's file."""
        for process in [each for each in self._idle if not each.is_alive]:
            self._idle.pop(process).cancel()
        latest_first = list(reversed(self._idle))  # so that spare ones retire
        fit = [
            each for wanted in (token, None) for each in latest_first if each.open_file is wanted
        ]
        is_full = len(self._idle) + self._busy >= MOST_PROCESSES
        if found := next(iter(fit or (self._idle if is_full else [])), None):
            self._idle.pop(found).cancel()
        return found

    def _retire(self, process: ReaderProcess) -> None:
        del self._idle[process]
        process.kill()

    async def _watch(self, process: ReaderProcess, wait: Callable[[], Result]) -> Result:
        """It counts its own looks and not the clock, in case this process is held up too."""
        waiting = asyncio.get_running_loop().run_in_executor(self._threads, wait)
        used = used_before = process.processor_seconds()
        stalled_seconds = 0.0
        try:
            while stalled_seconds < STALL_SECONDS:
                await asyncio.wait([waiting], timeout=WATCH_SECONDS)
                if waiting.done():
                    return waiting.result()
                last, used = used, process.processor_seconds()
                stalled_seconds = 0 if used > last else stalled_seconds + WATCH_SECONDS
                if used - used_before > QUICK_CALL_SECONDS:
                    process.give_way()
        finally:
            waiting.cancel()
        raise ReaderLost(f"it did nothing for {STALL_SECONDS} s")


class ReaderFile:
    """A file that a reader process is sent once, and keeps open for as long as this lives.

    `reader` names the class that opens it, as "module:Class", so that only readers import that.
    """

    def __init__(self, pool: ReaderPool, reader: str, data: bytes) -> None:
        self.reader, self.data, self.token = reader, data, object()
        self._pool = pool
        weakref.finalize(self, _close_soon, asyncio.get_running_loop(), pool, self.token)

    async def call(self, method: str, *arguments: Any) -> Any:
        return await self._pool.run(self, method, arguments)

    def close(self) -> None:
        self._pool.close_file(self.token)


def _close_soon(loop: asyncio.AbstractEventLoop, pool: ReaderPool, token: object) -> None:
    """The last reference may go on any thread, or after the loop has ended."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(pool.close_file, token)
