"""The program of a `ReaderProcess`. It ends when its parent closes the connection, or dies."""

import math
import os
import pickle
import pkgutil
import resource
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from io import BufferedIOBase
from typing import Any

from triptych.errors import InvalidRequest, TriptychError

MEMORY_BYTES = 4 * 2**30

# A function, a method of the open file, or a reader's name and a file to open for that method.
Call = Callable[..., Any] | str | tuple[str, bytes, Any]


def send(message: object, stream: BufferedIOBase) -> None:
    """Straight to the socket, since a pickle in memory would be one more copy of a file."""
    pickle.dump(message, stream, pickle.HIGHEST_PROTOCOL)
    stream.flush()


def main(descriptor: int) -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    if hard_limit == resource.RLIM_INFINITY or hard_limit > MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # systemd sends this to every process of a service, whose requests may still be draining.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_on_hang_up, args=[descriptor], daemon=True).start()
    with suppress(EOFError, ConnectionError, pickle.UnpicklingError):
        Reader(socket.socket(fileno=descriptor).makefile("rwb")).serve()


def _exit_on_hang_up(descriptor: int) -> None:
    """Ends the process with its parent, even in the middle of a long call."""
    watched = select.poll()
    watched.register(descriptor, select.POLLHUP)
    watched.poll()
    os._exit(0)


class Reader:
    """The loop that answers the parent's calls, and holds one file open between them."""

    def __init__(self, stream: BufferedIOBase) -> None:
        self._stream = stream
        self._file: object = None

    def serve(self) -> None:
        send(True, self._stream)
        while True:
            self._answer(pickle.load(self._stream))

    def _answer(self, request: tuple[Call, tuple[Any, ...], float] | None) -> None:
        if request:
            send(self._outcome(*request), self._stream)
        else:
            self._file = None

    def _outcome(self, call: Call, arguments: tuple[Any, ...], seconds: float) -> object:
        signal.alarm(math.ceil(2 * seconds))  # the parent kills it sooner, unless that has died
        try:
            if isinstance(call, tuple):
                reader, data, call = call
                self._file = None  # before the next is opened
                self._file = pkgutil.resolve_name(reader)(data)
            function: Any = getattr(self._file, call) if isinstance(call, str) else call
            return function(*arguments)
        except TriptychError as error:
            return error
        except MemoryError:
            return InvalidRequest(
                f"reading it takes more than {MEMORY_BYTES // 2**30} GiB of memory"
            )
        finally:
            signal.alarm(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
