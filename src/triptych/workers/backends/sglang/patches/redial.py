"""Lets prefill reach a decode worker again once a cut link has healed.

SGLang reconnects only to a peer that NIXL has forgotten. But NIXL 1.5 keeps a broken connection,
and fails every later write on it.
"""

from collections.abc import Callable
from typing import Any

from triptych.workers.backends.sglang.patches import require, wrap


def redial_after_failed_writes() -> None:
    """Patch SGLang to drop a peer before it reconnects. Call this in the scheduler's process."""
    from sglang.srt.disaggregation.nixl.conn import NixlKVManager
    from sglang.srt.disaggregation.nixl.transport import NixlTransport

    require(NixlKVManager, "_peers", "_peer_reload_times", "_peer_reload_lock")
    require(NixlTransport, "is_loaded", "unload")
    wrap(NixlKVManager, "_reload_invalidated_peers", _forget_and_reconnect)


def _forget_and_reconnect(reconnect: Callable[..., None], manager: Any, names: Any) -> None:
    with manager._peer_reload_lock:
        for name in list(names):
            manager._peer_reload_times.pop(name, None)  # else SGLang may put the reconnection off
            peer = manager._peers.get(name)
            if peer and manager.transport.is_loaded(peer.remote):
                manager.transport.unload(peer.remote)
    reconnect(manager, names)
