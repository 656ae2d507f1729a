"""Runs the readers of complex files in child processes, which can be killed.

A damaged file can make such a reader loop, crash or fill memory. Only its own request then fails.
"""

import asyncio
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Pipe
from typing import Any, TypeVar

from triptych.errors import InvalidRequest, TriptychError

Result = TypeVar("Result")

MOST_PROCESSES = 16  # twice what one request takes, so that one that hangs leaves some for others
IDLE_SECONDS = 60


class ReaderProcess:
    """One child process, which calls the functions that it is sent, one at a time."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "triptych.media.readers.script", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                process_group=0,  # or Ctrl-C would end it while its request drains
            )
        self._is_ready = False

    def wait_until_ready(self) -> None:
        self._is_ready = self._is_ready or self._connection.recv()

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], seconds: float) -> Any:
        """Return the function's result, or the error that it raised."""
        try:
            self._connection.send((function, arguments, seconds))
            return self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            raise InvalidRequest(f"it crashed its reader, with status {status}") from None

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        self._process.kill()
        threading.Thread(target=self._process.wait, daemon=True).start()  # or it stays a zombie


class ReaderPool:
    """A service's reader processes. They start when needed, and end after a minute unused."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._idle: dict[ReaderProcess, asyncio.TimerHandle] = {}  # each with its end
        self._vacancies = asyncio.Semaphore(MOST_PROCESSES)
        self._threads = ThreadPoolExecutor(MOST_PROCESSES, "readers")

    async def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call a module's function in a child process, which is killed if this is cancelled.

        The child imports that module, so keep it light. Arguments and results travel as pickles.
        """
        async with self._vacancies:
            process = self._idle_process() or await self._on_thread(ReaderProcess)
            try:
                outcome: Result | TriptychError = await self._call(process, function, arguments)
            except BaseException:
                process.kill()
                raise
            loop = asyncio.get_running_loop()
            self._idle[process] = loop.call_later(IDLE_SECONDS, self._retire, process)
        if isinstance(outcome, TriptychError):
            raise TriptychError.with_code(outcome.code, str(outcome))
        return outcome

    def _idle_process(self) -> ReaderProcess | None:
        while self._idle:
            process, retirement = self._idle.popitem()  # the last used, so that spare ones retire
            retirement.cancel()
            if process.is_alive:
                return process
        return None

    def _retire(self, process: ReaderProcess) -> None:
        del self._idle[process]
        process.kill()

    async def _call(
        self, process: ReaderProcess, function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> Any:
        await self._on_thread(process.wait_until_ready)  # a slow start is not the file's fault
        seconds = self._timeout_seconds
        try:
            async with asyncio.timeout(seconds):
                return await self._on_thread(process.call, function, arguments, seconds)
        except TimeoutError:
            raise InvalidRequest(
                f"reading it took more than {seconds:g} s (--media-timeout-seconds)"
            ) from None

    async def _on_thread(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)
