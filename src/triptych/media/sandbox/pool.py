"""Runs the readers of complex files in child processes, which can be killed.

A damaged file can make such a reader loop, crash or fill memory. Only its own request then fails.
One crash breaks the whole of a `concurrent.futures` pool, and `anyio.to_process` cannot send a
call to the process that has its file open.
"""

import asyncio
import pickle
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from triptych.errors import InvalidRequest, TriptychError
from triptych.media.sandbox import script

Result = TypeVar("Result")

MOST_PROCESSES = 16  # twice what one request takes, so that one that hangs leaves some for others
IDLE_SECONDS = 60


class ReaderProcess:
    """One child process, which calls the functions that it is sent, one at a time."""

    def __init__(self) -> None:
        self.open_file: object = None  # the token of the `ReaderFile` that it holds
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", script.__name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                process_group=0,  # or Ctrl-C would end it while its request drains
            )
            self._stream = ours.makefile("rwb")
        self._is_ready = False

    def wait_until_ready(self) -> None:
        self._is_ready = self._is_ready or pickle.load(self._stream)

    def call(self, function: script.Call, arguments: tuple[Any, ...], seconds: float) -> Any:
        """Return the function's result, or the error that it raised."""
        try:
            script.send((function, arguments, seconds), self._stream)
            return pickle.load(self._stream)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self._process.wait()
            raise InvalidRequest(f"it crashed its reader, with status {status}") from None

    def close_file(self) -> None:
        self.open_file = None
        with suppress(OSError):
            script.send(None, self._stream)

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
        token = file and file.token
        async with self._vacancies:
            process = self._idle_process(token) or await self._on_thread(ReaderProcess)
            if file and process.open_file is not token:
                function = (file.reader, file.data, function)
            self._busy += 1
            try:
                outcome = await self._call(process, function, arguments)
            except BaseException:
                process.kill()
                raise
            finally:
                self._busy -= 1
            process.open_file = token
            if isinstance(outcome, TriptychError) or not file:
                process.close_file()
            loop = asyncio.get_running_loop()
            self._idle[process] = loop.call_later(IDLE_SECONDS, self._retire, process)
        if isinstance(outcome, TriptychError):
            raise TriptychError.with_code(outcome.code, str(outcome))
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

    async def _call(
        self, process: ReaderProcess, function: script.Call, arguments: tuple[Any, ...]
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
        """A later call opens it again."""
        self._pool.close_file(self.token)


def _close_soon(loop: asyncio.AbstractEventLoop, pool: ReaderPool, token: object) -> None:
    """The last reference may go on any thread, or after the loop has ended."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(pool.close_file, token)
