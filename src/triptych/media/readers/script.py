"""The program of a `ReaderProcess`. It ends when its parent closes the connection, or dies."""

import math
import os
import resource
import select
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from triptych.errors import InvalidRequest, TriptychError

MEMORY_BYTES = 4 * 2**30


def main(descriptor: int) -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    if hard_limit == resource.RLIM_INFINITY or hard_limit > MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # systemd sends this to every process of a service, whose requests may still be draining.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_on_hang_up, args=[descriptor], daemon=True).start()
    connection = Connection(descriptor)
    with suppress(EOFError, ConnectionError):
        connection.send(True)
        while True:
            connection.send(_outcome_of_next_call(connection))


def _exit_on_hang_up(descriptor: int) -> None:
    """Ends the process with its parent, even in the middle of a long call."""
    watched = select.poll()
    watched.register(descriptor, select.POLLHUP)
    watched.poll()
    os._exit(0)


def _outcome_of_next_call(connection: Connection) -> object:
    function, arguments, seconds = connection.recv()
    signal.alarm(math.ceil(2 * seconds))  # the parent kills it sooner, unless the parent has died
    try:
        return function(*arguments)
    except TriptychError as error:
        return error
    except MemoryError:
        return InvalidRequest(f"reading it takes more than {MEMORY_BYTES // 2**30} GiB of memory")
    finally:
        signal.alarm(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
