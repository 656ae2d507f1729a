"""What the signals that stop a service or a stack mean: the first drains, and the second ends."""

import asyncio
import signal
import time
from collections.abc import Callable

from triptych.workers.lifetime import exit_now

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A parent's words to its children. systemd sends SIGTERM to parent and child alike, so one more
# from the parent would count as the second.
DRAIN_SIGNAL = signal.SIGUSR2  # drain now; it simply ends a service that is still loading
HOLD_SIGNAL = signal.SIGURG  # keep serving until DRAIN_SIGNAL; one that is loading ignores it
END_SIGNAL = signal.SIGUSR1  # as a second stop signal

LAST_WORDS_SECONDS = 0.2  # for a gateway to send each client its error
ECHO_SECONDS = 0.2
HOLD_WAIT_SECONDS = 0.5  # how long a child gives its parent to react to a signal that both got


class StopRequests:
    """The handler of stop signals, which calls `drain` for the first and `end` for a later one.

    A signal right behind the first is its echo, and is dropped: `timeout` and other wrappers send
    theirs both to a process and to its group.
    """

    def __init__(self, drain: Callable[[], object], end: Callable[[int], object]) -> None:
        """`end` takes the exit status by which a shell would report the signal."""
        self._drain = drain
        self._end = end
        self._first_at: float | None = None

    def __call__(self, number: int, _frame: object = None) -> None:
        if self._first_at is None:
            self._first_at = time.monotonic()
            self._drain()
        elif time.monotonic() - self._first_at > ECHO_SECONDS:
            self._end(128 + number)


class StopAtOnce(SystemExit):
    """An exit for which a supervisor kills its children, and does not let them drain."""


async def until_told_to_drain(
    has_supervisor: bool, cut_answers: Callable[[], None] | None, statuses: list[int]
) -> None:
    """Wait for a service's first stop signal. From then on, another ends the process.

    Its exit status joins `statuses`, since a drain whose answers are cut may end the process first.
    """
    loop = asyncio.get_running_loop()
    must_drain, is_held = asyncio.Event(), asyncio.Event()

    def drain_unless_held() -> None:
        if not is_held.is_set():
            must_drain.set()

    def end(status: int) -> None:
        if not cut_answers:
            exit_now(status)
        statuses.append(status)
        cut_answers()
        loop.call_later(LAST_WORDS_SECONDS, exit_now, status)

    pause = HOLD_WAIT_SECONDS if has_supervisor else 0
    requests = StopRequests(lambda: loop.call_later(pause, drain_unless_held), end)
    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, requests, number)
    if has_supervisor:
        loop.add_signal_handler(HOLD_SIGNAL, is_held.set)
        loop.add_signal_handler(DRAIN_SIGNAL, must_drain.set)
        loop.add_signal_handler(END_SIGNAL, end, 128 + signal.SIGTERM)
    await must_drain.wait()
