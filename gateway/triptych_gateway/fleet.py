"""Finds the workers, and keeps up with how they are."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable

from triptych import v1 as pb
from triptych.errors import InvalidRequest, StartupError, Unavailable
from triptych.models.checkpoint import Checkpoint
from triptych.serving.addresses import join_address, split_address
from triptych.serving.dialer import Dialer
from triptych.serving.settings import GatewaySettings
from triptych.serving.tasks import Tasks
from triptych_gateway.capacity import Capacity
from triptych_gateway.replica import Replica
from triptych_gateway.routing import Route, find_route

logger = logging.getLogger(__name__)

REFRESH_SECONDS = 1


class Fleet:
    def __init__(self, settings: GatewaySettings, checkpoint: Checkpoint, tasks: Tasks) -> None:
        self._config_digest = checkpoint.config_digest
        self._capacity = Capacity(checkpoint, settings)
        self._dialer = Dialer(settings)
        self._tasks = tasks
        self._names = {
            pb.STAGE_ENCODER: settings.encoder_addresses,
            pb.STAGE_PREFILL: settings.prefill_addresses,
            pb.STAGE_DECODE: settings.decode_addresses,
        }
        self._resolved: dict[str, list[str]] = {}
        self._replicas: dict[tuple[pb.Stage.ValueType, str], Replica] = {}
        try:
            self._hosts = {
                name: split_address(name) for names in self._names.values() for name in names
            }
        except InvalidRequest as error:
            raise StartupError(f"a worker's address is wrong: {error}") from None

    def replicas(self) -> list[Replica]:
        return [self._replicas[key] for key in sorted(self._replicas)]

    def count_healthy(self, stage: "pb.Stage.ValueType") -> int:
        return sum(replica.stage == stage and not replica.problem for replica in self.replicas())

    def route(self, with_encoder: bool) -> Route:
        return find_route(self.replicas, with_encoder)

    def problem(self) -> str:
        """Why a request with images cannot be served; empty when it can."""
        try:
            self.route(with_encoder=True)
        except Unavailable as error:
            return str(error)
        return ""

    async def statuses(self) -> list[pb.WorkerStatus]:
        await self._refresh()
        return [replica.status() for replica in self.replicas()]

    async def watch(self, report_ready: Callable[[bool], Awaitable[None]]) -> None:
        while True:
            await self._discover()
            await self._refresh()
            await report_ready(not self.problem())
            await asyncio.sleep(REFRESH_SECONDS)

    async def close(self) -> None:
        for replica in self._replicas.values():
            await replica.channel.close()

    async def _refresh(self) -> None:
        before = {replica: replica.problem for replica in self._replicas.values()}
        await asyncio.gather(*(replica.refresh() for replica in before))
        for replica, problem in before.items():
            if replica.problem != problem:
                logger.info("%s: %s", replica, replica.problem or "ready")
                if not replica.problem and (
                    shortfall := self._capacity.shortfall(replica.info.capabilities)
                ):
                    logger.warning("%s: %s", replica, shortfall)

    async def _discover(self) -> None:
        await asyncio.gather(*map(self._resolve, self._hosts))
        found = {
            (stage, address)
            for stage, names in self._names.items()
            for name in names
            for address in self._resolved.get(name, ())
        }
        for stage, address in found - self._replicas.keys():
            self._replicas[stage, address] = Replica(
                stage, address, self._config_digest, self._dialer
            )
        for key in self._replicas.keys() - found:
            self._tasks.spawn(_retire(self._replicas.pop(key)))

    async def _resolve(self, name: str) -> None:
        host, port = self._hosts[name]
        try:
            records = await asyncio.get_running_loop().getaddrinfo(
                host, port, type=socket.SOCK_STREAM
            )
        except OSError:
            return  # keep the last answer: a DNS outage must not take working replicas away
        # A replica with both kinds of address would otherwise count twice.
        records = [record for record in records if record[0] == socket.AF_INET] or records
        self._resolved[name] = [join_address(str(record[4][0]), port) for record in records]


async def _retire(replica: Replica) -> None:
    """A draining worker leaves DNS first, and its calls and leases end later."""
    while replica.calls or replica.holders:  # noqa: ASYNC110
        await asyncio.sleep(REFRESH_SECONDS)
    await replica.channel.close()
