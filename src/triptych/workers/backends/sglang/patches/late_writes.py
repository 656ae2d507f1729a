"""Keeps a prefill worker's late write out of blocks that decode has given to another request.

After a failed hand-off, SGLang's decode waits 30 s for prefill to say that it has stopped writing,
and then reuses the blocks anyway. A prefill that was only frozen would wake and overwrite them.
"""

import math
import socket
import time
from collections.abc import Callable
from enum import Enum, auto
from threading import Thread
from typing import Any

from triptych.workers.backends.sglang.patches import require, wrap

POLL_SECONDS = 1
# A prefill whose write has failed never says so. Counted, so that time spent frozen is left out.
PATIENT_POLLS = 30


class PrefillState(Enum):
    """The state of a prefill rank that may still write, as far as a connection to it can tell."""

    RUNNING = auto()
    SILENT = auto()  # frozen, or cut off
    DEAD = auto()


def guard_against_late_writes() -> None:
    """Patch SGLang to hold such blocks until it is safe. Call this in the scheduler's process."""
    from sglang.srt.disaggregation.decode import DecodeTransferQueue
    from sglang.srt.disaggregation.nixl.conn import NixlKVManager, NixlKVReceiver

    require(NixlKVManager, "register_deferred_abort_room", "note_abort_ack")
    require(NixlKVReceiver, "_send_abort_notification", "bootstrap_room", "kv_mgr")
    require(DecodeTransferQueue, "deferred_kv_release_timeout")
    wrap(DecodeTransferQueue, "_defer_release", _hold_blocks_until_safe)


def _hold_blocks_until_safe(hold_blocks: Callable[..., None], queue: Any, request: Any) -> None:
    queue.deferred_kv_release_timeout = math.inf
    hold_blocks(queue, request)
    Thread(target=_release_when_safe, args=[request, request.kv_receiver], daemon=True).start()


def _release_when_safe(request: Any, receiver: Any) -> None:
    """Acknowledge the abort for the prefill ranks, once they are dead or have long had it."""
    ranks = receiver.bootstrap_infos or []
    polls = 0
    while polls < PATIENT_POLLS:
        time.sleep(POLL_SECONDS)
        if request.kv_receiver is None:  # they have answered
            return
        states = {_probe_prefill(rank["rank_ip"], rank["rank_port"]) for rank in ranks}
        if states <= {PrefillState.DEAD}:
            time.sleep(POLL_SECONDS)  # for what they had already sent
            break
        polls = 0 if PrefillState.SILENT in states else polls + 1
        if polls == 1:  # the first abort may have been lost with the link
            receiver._send_abort_notification()
    manager = receiver.kv_mgr
    rendezvous_id = receiver.bootstrap_room
    generation = manager.register_deferred_abort_room(rendezvous_id)
    for rank_index in range(len(ranks)):
        manager.note_abort_ack(rendezvous_id, rank_index, generation)


def _probe_prefill(host: str, port: int) -> PrefillState:
    """Connect to a prefill rank, and see whether it greets.

    The kernel accepts a connection for a frozen process, but only a running ZeroMQ greets.
    """
    try:
        with socket.create_connection((host, port), POLL_SECONDS) as connection:
            return PrefillState.RUNNING if connection.recv(1) else PrefillState.SILENT
    except ConnectionRefusedError:
        return PrefillState.DEAD
    except OSError:
        return PrefillState.SILENT
