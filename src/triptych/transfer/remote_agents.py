"""Keeps NIXL's table of peers to those that are still there."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from triptych import v1 as pb

# The most peers in any table that is not told when one leaves, such as that of their transports.
REMEMBERED_PEERS = 256


@dataclass
class RemoteAgent:
    """A peer whose metadata NIXL has loaded."""

    name: str
    transfers: int = 0  # in flight
    has_failed: bool = False


class RemoteAgents:
    """The peers that an agent has dialled, by the checksum of their metadata.

    A peer is forgotten once its connection has failed, and never for being idle: to dial a live
    peer again leaks a socket at both ends. Call this from the NIXL thread only.
    """

    def __init__(self, nixl: Any, agent: Any) -> None:
        self._nixl = nixl
        self._agent = agent
        self._peers: dict[str, RemoteAgent] = {}

    def __len__(self) -> int:
        return len(self._peers)

    def load(self, destination: pb.Destination) -> str:
        """Return the peer's name in NIXL, having loaded its metadata if NIXL lacks it."""
        checksum = destination.agent_metadata_sha256
        peer = self._peers.get(checksum)
        if not (peer and self._is_loaded(peer)):
            name = self._agent.loadRemoteMD(destination.agent_metadata)
            peer = self._peers.setdefault(checksum, RemoteAgent(name))
        return peer.name

    def begin_transfer(self, checksum: str) -> None:
        self._peers[checksum].transfers += 1

    def end_transfer(self, checksum: str, succeeded: bool) -> None:
        """After a failure the peer is forgotten, so that it is dialled anew.

        That waits for its other transfers, which NIXL would report as failed while they may land.
        """
        peer = self._peers[checksum]
        peer.transfers -= 1
        peer.has_failed |= not succeeded
        if peer.has_failed and not peer.transfers:
            self._forget(checksum)

    def forget_departed(self) -> None:
        """Ping each idle peer, since NIXL tells of a broken connection only to one who uses it."""
        self._agent.getNotifs({})  # other workers' pings, which would pile up
        for checksum, peer in list(self._peers.items()):
            if not peer.transfers and not self._is_connected(peer):
                self._forget(checksum)

    def _is_loaded(self, peer: RemoteAgent) -> bool:
        """NIXL drops a peer by itself when their connection breaks under a transfer."""
        no_memory = self._nixl.nixlXferDList(self._nixl.DRAM_SEG)
        return bool(self._agent.checkRemoteMD(peer.name, no_memory) == self._nixl.NIXL_SUCCESS)

    def _is_connected(self, peer: RemoteAgent) -> bool:
        try:
            self._agent.genNotif(peer.name, "")
        except Exception:  # NIXL's exceptions share no base of their own
            return False
        return True

    def _forget(self, checksum: str) -> None:
        peer = self._peers.pop(checksum)
        with suppress(Exception):  # NIXL may have dropped it already
            self._agent.invalidateRemoteMD(peer.name)
