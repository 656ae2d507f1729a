"""A consumer's connections to the workers that own its tickets."""

import asyncio
from contextlib import suppress

import grpc

from triptych import v1 as pb
from triptych.errors import Unavailable
from triptych.rpc.dialer import Dialer

CONNECT_SECONDS = 8
RECONNECT_SECONDS = 1.5


class OwnerChannels:
    """A cache of gRPC channels to the owners of tickets, one for each address."""

    def __init__(self, dialer: Dialer) -> None:
        self.metadata = dialer.metadata
        self._dialer = dialer
        self._channels: dict[str, grpc.aio.Channel] = {}

    def stub(self, address: str) -> "pb.TransferServiceAsyncStub":
        return pb.TransferServiceStub(self._channel(address))

    async def connect(self, address: str) -> None:
        """Wait until the owner is connected, or raise `Unavailable`.

        A request that was never sent strands no destination rows, so retries during an outage cost
        none.
        """
        channel = self._channel(address)
        states = grpc.ChannelConnectivity
        # A channel that has failed says so until it next connects, which it tries each second.
        with suppress(TimeoutError):
            async with asyncio.timeout(CONNECT_SECONDS) as wait:
                while (state := channel.get_state(try_to_connect=True)) != states.READY:
                    if state == states.TRANSIENT_FAILURE:
                        wait.reschedule(asyncio.get_running_loop().time() + RECONNECT_SECONDS)
                    await channel.wait_for_state_change(state)
                return
        raise Unavailable(f"the ticket's owner {address} cannot be reached").with_peers(address)

    async def close(self) -> None:
        for channel in self._channels.values():
            await channel.close()

    def _channel(self, address: str) -> grpc.aio.Channel:
        if address not in self._channels:
            self._channels[address] = self._dialer.channel(address)
        return self._channels[address]
