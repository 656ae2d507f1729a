"""The program of a `ReaderProcess`. It ends when its parent closes the connection, or dies."""

import gc
import os
import pickle
import pkgutil
import resource
import select
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BufferedIOBase
from typing import Any

from triptych.errors import InvalidRequest, TriptychError, cause_of
from triptych.heap import trim_heap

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
            with ThreadPoolExecutor(1) as thread:  # whose priority the parent may lower
                send(thread.submit(self._outcome, *request).result(), self._stream)
        else:
            self._file = None
            gc.collect()  # a reader's objects refer to each other
            trim_heap()

    def _outcome(self, call: Call, arguments: tuple[Any, ...], seconds: float) -> object:
        # Processor time, so that load is never the file's fault. The signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            if isinstance(call, tuple):
                reader, data, call = call
                self._file = None  # before the next is opened
                self._file = pkgutil.resolve_name(reader)(data)
            signal.setitimer(signal.ITIMER_PROF, seconds * getattr(self._file, "threads", 1))
            function: Any = getattr(self._file, call) if isinstance(call, str) else call
            return function(*arguments)
        except TriptychError as error:
            error.cause = cause_of(error)  # since its traceback stays here
            return error
        except MemoryError:
            return InvalidRequest(
                f"reading it takes more than {MEMORY_BYTES // 2**30} GiB of memory"
            )
        except Exception as error:
            traceback.print_exc()
            return TriptychError(f"a reader failed: {error!r:.200}")
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
