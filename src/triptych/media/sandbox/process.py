"""One reader: a child process that calls the functions that it is sent, one at a time."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

import psutil

from triptych.errors import InvalidRequest
from triptych.media.sandbox import script

SLOW_CALL_NICENESS = 10  # beside a quick call, a slow one then has a tenth of a core


class ReaderLost(Exception):
    """A reader did not start, or has stopped working. That says nothing about its file."""


class ReaderCrashed(ReaderLost):
    """A reader died during a call. Its file may be the cause, or else the kernel."""


class ReaderProcess:
    """The parent's end of a reader."""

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
        self.is_ready = False
        self._watched = psutil.Process(self._process.pid)

    def wait_until_ready(self) -> None:
        try:
            self.is_ready = pickle.load(self._stream)
        except (EOFError, OSError):
            raise ReaderLost(f"it ended with status {self._process.wait()} as it started") from None

    def call(self, function: script.Call, arguments: tuple[Any, ...], seconds: float) -> Any:
        """Return the function's result, or the error that it raised."""
        try:
            script.send((function, arguments, seconds), self._stream)
            return pickle.load(self._stream)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self._process.wait()
        if status != -signal.SIGPROF:
            raise ReaderCrashed(f"status {status}")
        return InvalidRequest(
            f"reading it took more than {seconds:g} s of processor time (--media-timeout-seconds)"
        )

    def processor_seconds(self) -> float:
        with suppress(psutil.NoSuchProcess):
            times = self._watched.cpu_times()
            return times.user + times.system
        return 0

    def give_way(self) -> None:
        """Lower the priority of the call under way. It cannot be raised again, so each call has a
        thread of its own, and the main thread is left alone."""
        if sys.platform == "linux":  # elsewhere a thread has no priority of its own
            with suppress(psutil.NoSuchProcess, OSError):
                niceness = self._watched.nice() + SLOW_CALL_NICENESS
                for thread in {each.id for each in self._watched.threads()} - {self._process.pid}:
                    os.setpriority(os.PRIO_PROCESS, thread, niceness)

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
