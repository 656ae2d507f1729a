"""Ties a process's end to its parent's, and ends a process together with its children."""

import ctypes
import multiprocessing
import os
import signal
from typing import NoReturn

PR_SET_PDEATHSIG = 1


def die_with_parent(parent_pid: int) -> None:
    """Have the kernel kill this process when its parent ends, even by SIGKILL."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        os._exit(1)


def exit_now(status: int) -> NoReturn:
    """Kill this process's children and exit, with no clean-up.

    A forward pass may have long to run, and NIXL can crash as memory is freed.
    """
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(status)
