"""A consumer's connections to the workers that own its tickets."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import grpc

from triptych import v1 as pb
from triptych.errors import Unavailable
from triptych.rpc.dialer import Dialer
from triptych.rpc.tasks import BackgroundTasks
from triptych.transfer.remote_agents import REMEMBERED_PEERS

CONNECT_SECONDS = 8
RECONNECT_SECONDS = 1.5
IDLE_SECONDS = 60


class OwnerChannels:
    """A cache of gRPC channels to the owners of tickets, one for each address.

    Nobody says when an owner has left, so a channel is closed once it has gone unused for a while.
    """

    def __init__(self, dialer: Dialer, tasks: BackgroundTasks) -> None:
        self.metadata = dialer.metadata
        self._dialer = dialer
        self._tasks = tasks
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._users: Counter[str] = Counter()
        self._idle: dict[str, asyncio.TimerHandle] = {}  # longest unused first

    @contextmanager
    def stub(self, address: str) -> "Iterator[pb.TransferServiceAsyncStub]":
        """Yield a stub for the owner, whose channel stays open for the length of the block."""
        with self._using(address) as channel:
            yield pb.TransferServiceStub(channel)

    async def connect(self, address: str) -> None:
        """Wait until the owner is connected, or raise `Unavailable`.

        A request that was never sent strands no destination rows, so retries during an outage cost
        none.
        """
        states = grpc.ChannelConnectivity
        # A channel that has failed says so until it next connects, which it tries each second.
        with self._using(address) as channel, suppress(TimeoutError):
            async with asyncio.timeout(CONNECT_SECONDS) as wait:
                while (state := channel.get_state(try_to_connect=True)) != states.READY:
                    if state == states.TRANSIENT_FAILURE:
                        wait.reschedule(asyncio.get_running_loop().time() + RECONNECT_SECONDS)
                    await channel.wait_for_state_change(state)
                return
        raise Unavailable(f"the ticket's owner {address} cannot be reached").with_peers(address)

    async def close(self) -> None:
        while self._channels:
            _, channel = self._channels.popitem()
            await channel.close()

    @contextmanager
    def _using(self, address: str) -> Iterator[grpc.aio.Channel]:
        if timer := self._idle.pop(address, None):
            timer.cancel()
        self._users[address] += 1
        try:
            yield self._channel(address)
        finally:
            self._users[address] -= 1
            if not self._users[address]:
                del self._users[address]
                self._forget_later(address)

    def _channel(self, address: str) -> grpc.aio.Channel:
        if address not in self._channels:
            self._channels[address] = self._dialer.channel(address)
        return self._channels[address]

    def _forget_later(self, address: str) -> None:
        loop = asyncio.get_running_loop()
        self._idle[address] = loop.call_later(IDLE_SECONDS, self._forget, address)
        if len(self._idle) > REMEMBERED_PEERS:
            self._forget(next(iter(self._idle)))

    def _forget(self, address: str) -> None:
        self._idle.pop(address).cancel()
        if channel := self._channels.pop(address, None):
            self._tasks.spawn_isolated(channel.close())
