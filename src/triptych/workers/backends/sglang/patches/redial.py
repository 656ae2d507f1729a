"""Lets prefill reach a decode worker again once a cut link has healed.

SGLang reconnects only to a peer that NIXL has forgotten. But NIXL 1.5 keeps a broken connection,
and fails every later write on it.
"""

from contextlib import suppress
from typing import Any


def redial_after_failed_writes() -> None:
    """Patch SGLang to drop a peer before it reconnects. Call this in the scheduler's process."""
    from sglang.srt.disaggregation.nixl.conn import NixlKVManager

    reconnect = NixlKVManager._reload_invalidated_peers

    def forget_and_reconnect(manager: Any, peers: dict[str, Any]) -> None:
        for name in list(peers):
            manager._peer_reload_times.pop(name, None)  # else SGLang may put the reconnection off
            with suppress(Exception):  # NIXL may have forgotten it after all
                manager.agent.remove_remote_agent(name)
        reconnect(manager, peers)

    NixlKVManager._reload_invalidated_peers = forget_and_reconnect
