"""Finds the workers, and keeps up with how they are."""

import asyncio
import logging
import math
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from triptych import v1 as pb
from triptych.errors import InvalidRequest, Mismatch, StartupError, Unavailable
from triptych.models.checkpoint import Checkpoint
from triptych.protocol.names import stage_name
from triptych.rpc.addresses import join_address, split_address
from triptych.rpc.dialer import Dialer
from triptych.rpc.tasks import BackgroundTasks
from triptych.settings import GatewaySettings
from triptych_gateway.fleet.capacity import Capacity
from triptych_gateway.fleet.pairing import Route, find_route
from triptych_gateway.fleet.replica import REFRESH_SECONDS, Replica

logger = logging.getLogger(__name__)

STATUS_SECONDS = 2  # after this, a silent worker is shown as it last was
OUTAGE_POLL_SECONDS = 0.2


class Fleet:
    def __init__(
        self, settings: GatewaySettings, checkpoint: Checkpoint, tasks: BackgroundTasks
    ) -> None:
        # The model's context, or less where the workers' pools last held less.
        self.context_tokens = checkpoint.context_tokens
        self._config_digest = checkpoint.config_digest
        self._capacity = Capacity(checkpoint, settings)
        self._dialer = Dialer(settings)
        self._recovery_seconds = settings.recovery_seconds
        self._tasks = tasks
        self._names = {
            pb.STAGE_ENCODER: settings.encoder_addresses,
            pb.STAGE_PREFILL: settings.prefill_addresses,
            pb.STAGE_DECODE: settings.decode_addresses,
        }
        self._resolved: dict[str, list[str]] = {}
        self._replicas: dict[tuple[pb.Stage.ValueType, str], Replica] = {}
        self._last_served = {False: -math.inf, True: -math.inf}  # without images, and with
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

    async def route(self, with_encoder: bool, fingerprint: str = "") -> Route:
        """Waits out an outage for `--recovery-seconds` from its start, and then fails at once."""
        while True:
            try:
                return self._route_now(with_encoder, fingerprint)
            except Unavailable:
                if time.monotonic() - self._last_served[with_encoder] > self._recovery_seconds:
                    raise
            await asyncio.sleep(OUTAGE_POLL_SECONDS)

    def problem(self) -> str:
        """Why a request with images cannot be served; empty when it can."""
        try:
            self._route_now(with_encoder=False)
            self._route_now(with_encoder=True)
        except Unavailable as error:
            return str(error)
        return ""

    async def statuses(self) -> list[pb.WorkerStatus]:
        with suppress(TimeoutError):
            async with asyncio.timeout(STATUS_SECONDS):
                await asyncio.gather(*(replica.refresh() for replica in self.replicas()))
        return [replica.status() for replica in self.replicas()]

    async def clear_caches(self) -> int:
        """Tries every worker, and says how many there are."""
        replicas = {each.address: each for each in self.replicas()}.values()
        results = await asyncio.gather(*(each.clear_cache() for each in replicas))
        if problems := [problem for problem in results if problem]:
            raise Unavailable(f"not every cache was cleared: {'; '.join(problems)}")
        return len(replicas)

    async def watch(self, report_ready: Callable[[bool], Awaitable[None]]) -> None:
        while True:
            await self._discover()
            await report_ready(not self.problem())
            await asyncio.sleep(REFRESH_SECONDS)

    async def close(self) -> None:
        for replica in self._replicas.values():
            await replica.channel.close()

    def _route_now(self, with_encoder: bool, fingerprint: str = "") -> Route:
        try:
            route = find_route(self.replicas, with_encoder, fingerprint)
        except Unavailable as error:
            if fingerprint and not self.problem():  # no wait will bring the old model back
                raise Mismatch("the workers' model was replaced during the answer") from error
            raise
        self._last_served[with_encoder] = time.monotonic()
        self.context_tokens = route.context_tokens
        return route

    def _vet(self, replica: Replica) -> str:
        info = replica.info
        if replica.stage not in info.roles:
            return f"it serves {', '.join(map(stage_name, info.roles))}"
        if info.model.config_digest != self._config_digest:
            return f"its model, {info.model.name}, has other files than the gateway's"
        joins = replica.problem and not info.draining
        if joins and (shortfall := self._capacity.shortfall(info.capabilities)):
            logger.warning("%s: %s", replica, shortfall)
        return ""

    async def _discover(self) -> None:
        await asyncio.gather(*map(self._resolve, self._hosts))
        found = {
            (stage, address)
            for stage, names in self._names.items()
            for name in names
            for address in self._resolved.get(name, ())
        }
        for key in found - self._replicas.keys():
            self._replicas[key] = Replica(*key, self._dialer, self._tasks, self._vet)
            self._tasks.spawn(self._follow(self._replicas[key]))
        for key in self._replicas.keys() - found:
            del self._replicas[key]

    async def _follow(self, replica: Replica) -> None:
        """A draining worker leaves DNS first, and its calls and leases end later."""
        key = replica.stage, replica.address
        while self._replicas.get(key) is replica or replica.calls or replica.holders:
            if not replica.is_resting:
                await replica.refresh()
            await asyncio.sleep(REFRESH_SECONDS)
        await replica.channel.close()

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
