"""This process's NIXL agent."""

import asyncio
import hashlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np
from cachetools import LRUCache

from triptych import v1 as pb
from triptych.errors import InvalidRequest, StartupError, Unavailable
from triptych.memory.pool import Pool
from triptych.protocol.ranges import ranges_of
from triptych.transfer.destinations import check_destination, plan_copies
from triptych.transfer.remote_agents import REMEMBERED_PEERS, RemoteAgents
from triptych.transfer.transports import UNKNOWN, ucx_log

Result = TypeVar("Result")

# The Python API fixes this at 0, which spins a whole core; hence the bindings below. Traffic
# wakes the thread at once whatever the delay.
PROGRESS_DELAY_MICROSECONDS = 100_000
LONGEST_POLL_SECONDS = 0.02
LOG_INTERVAL_SECONDS = 2
PING_INTERVAL_SECONDS = 10
UCX_MEMORY = {pb.MEMORY_KIND_DRAM: "host", pb.MEMORY_KIND_VRAM: "cuda"}


class NixlAgent:
    """This process's NIXL endpoint, which copies pool rows to and from other workers' memory.

    `name` must be new at each start, because peers refuse a known name with new addresses.
    """

    def __init__(
        self, name: str, thread: Executor, loopback_only: bool, on_gpu: bool = False
    ) -> None:
        os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")  # read on import
        os.environ.setdefault("UCX_TCP_USER_TIMEOUT", "3s")  # else a cut link hangs for good
        if on_gpu:  # elsewhere UCX would warn of an unused variable
            # UCX never drops a dead peer's mapping from this cache, so its pool would stay in use
            # and the worker that replaces it would find no room (openucx/ucx issue 11753).
            os.environ.setdefault("UCX_CUDA_IPC_CACHE", "n")
        if loopback_only:
            os.environ.setdefault("UCX_NET_DEVICES", "lo")  # else UCX listens everywhere
        self._name = name
        self._thread = thread
        self._log = ucx_log()
        # By the checksum of the peer's metadata. UCX names a transport once, not at each dial.
        self._transports: LRUCache[str, str] = LRUCache(REMEMBERED_PEERS)
        with _temporary_environment(self._log.environment):
            self._start(name)
        self._peers = RemoteAgents(self._nixl, self._agent)

    def _start(self, name: str) -> None:
        from nixl import _bindings

        self._nixl: Any = _bindings
        config = self._nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = PROGRESS_DELAY_MICROSECONDS
        config.syncMode = self._nixl.NIXL_THREAD_SYNC_STRICT  # the default crashes under threads
        try:
            self._agent = self._nixl.nixlAgent(name, config)
            self._agent.createBackend("UCX", {})
        except Exception as error:
            self._log.read(name)
            raise StartupError(f"NIXL cannot start (is $HOME readable?): {error}") from error

    @property
    def plugins(self) -> list[str]:
        return list(self._agent.getAvailPlugins())

    async def relay_log(self) -> None:
        """Pass UCX's warnings on to our own log, for as long as the worker runs."""
        while True:
            await self._call(self._log.read, self._name)
            await asyncio.sleep(LOG_INTERVAL_SECONDS)

    async def forget_departed_peers(self) -> None:
        """Free what NIXL keeps for peers that have gone, for as long as the worker runs."""
        while True:
            await asyncio.sleep(PING_INTERVAL_SECONDS)
            await self._call(self._peers.forget_departed)

    async def register(self, pool: Pool) -> None:
        """Let peers reach a pool's memory.

        Register every pool before the first `destination`, because peers load our metadata once.
        """
        region = (pool.address_of(0), pool.rows.nbytes, _device_index(pool), "")
        regions = self._nixl.nixlRegDList(self._memory_type(_memory_kind(pool)), [region])
        await self._call(self._agent.registerMem, regions)
        self._metadata: bytes = await self._call(self._agent.getLocalMD)

    def destination(self, pool: Pool, rows: list[int]) -> pb.Destination:
        """Describe these rows of our own pool, so that a peer can write to them."""
        return pb.Destination(
            agent_metadata=self._metadata,
            agent_metadata_sha256=hashlib.sha256(self._metadata).hexdigest(),
            memory_kind=_memory_kind(pool),
            device_index=_device_index(pool),
            descriptors=[
                pb.Descriptor(
                    address=pool.address_of(run.start), length_bytes=run.count * pool.row_bytes
                )
                for run in ranges_of(rows)
            ],
        )

    async def write(self, pool: Pool, rows: list[int], destination: pb.Destination) -> str:
        """Copy our rows to a peer, and return the transport once nothing more can land.

        Never cancel this, because the write would go on regardless.
        """
        return await self._move("write", pool, rows, destination)

    async def read(self, pool: Pool, rows: list[int], source: pb.Destination) -> None:
        """Copy a peer's memory into our rows.

        Never cancel this either. Do not use it over TCP, where a reader that dies can crash its
        source.
        """
        await self._move("read", pool, rows, source)

    async def _move(
        self, operation: str, pool: Pool, rows: list[int], destination: pb.Destination
    ) -> str:
        check_destination(destination, len(rows), pool.row_bytes)
        handle, status, transport = await self._call(self._post, operation, pool, rows, destination)
        try:
            delay = 0.0002
            while status == self._nixl.NIXL_IN_PROG:
                await asyncio.sleep(delay)
                delay = min(delay * 1.5, LONGEST_POLL_SECONDS)
                status = await self._call(self._agent.getXferStatus, handle)
        except Exception as error:  # NIXL's exceptions share no base of their own
            status = error
        succeeded = status == self._nixl.NIXL_SUCCESS
        await self._call(self._finish, handle, destination, succeeded)
        if not succeeded:
            raise Unavailable(f"the NIXL {operation} failed: {status}")
        return transport

    def _post(
        self, operation: str, pool: Pool, rows: list[int], destination: pb.Destination
    ) -> tuple[int, Any, str]:
        """Start a transfer. Returns its handle, its status or error, and its transport."""
        handle = self._prepare(operation, pool, rows, destination)
        peer = destination.agent_metadata_sha256
        self._peers.begin_transfer(peer)
        try:
            status = self._agent.postXferReq(handle)
        except Exception as error:
            return handle, error, UNKNOWN
        if operation == "read":
            return handle, status, UNKNOWN
        if peer not in self._transports:
            direction = UCX_MEMORY[_memory_kind(pool)], UCX_MEMORY[destination.memory_kind]
            self._transports[peer] = self._log.transport(self._name, direction)
        return handle, status, self._transports[peer]

    def _prepare(
        self, operation: str, pool: Pool, rows: list[int], destination: pb.Destination
    ) -> int:
        sources, targets, lengths = plan_copies(pool, rows, destination)

        def descriptors(kind: "pb.MemoryKind.ValueType", addresses: Any, device: int) -> Any:
            table = np.stack([addresses, lengths, np.full_like(lengths, device)], axis=1)
            return self._nixl.nixlXferDList(self._memory_type(kind), table)

        try:
            handle: int = self._agent.createXferReq(
                getattr(self._nixl, f"NIXL_{operation.upper()}"),
                descriptors(_memory_kind(pool), sources, _device_index(pool)),
                descriptors(destination.memory_kind, targets, destination.device_index),
                self._peers.load(destination),
            )
        except (self._nixl.nixlNotFoundError, self._nixl.nixlMismatchError) as error:
            raise InvalidRequest(f"the destination is not registered memory: {error}") from None
        except Exception as error:
            raise Unavailable(f"NIXL cannot reach the destination: {error}") from None
        return handle

    def _finish(self, handle: int, destination: pb.Destination, succeeded: bool) -> None:
        with suppress(Exception):  # NIXL may have dropped a dead peer and its requests already
            self._agent.releaseXferReq(handle)
        self._peers.end_transfer(destination.agent_metadata_sha256, succeeded)

    def _memory_type(self, kind: "pb.MemoryKind.ValueType") -> Any:
        return self._nixl.VRAM_SEG if kind == pb.MEMORY_KIND_VRAM else self._nixl.DRAM_SEG

    async def _call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call NIXL on its own thread, since a write may copy inline while it holds the lock."""
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))


def _memory_kind(pool: Pool) -> "pb.MemoryKind.ValueType":
    return pb.MEMORY_KIND_VRAM if pool.rows.is_cuda else pb.MEMORY_KIND_DRAM


def _device_index(pool: Pool) -> int:
    return pool.rows.device.index or 0


@contextmanager
def _temporary_environment(variables: dict[str, str]) -> Iterator[None]:
    """Set these variables, and afterwards put the whole environment back as it was."""
    saved = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - saved.keys():
            del os.environ[name]
        os.environ.update(saved)
