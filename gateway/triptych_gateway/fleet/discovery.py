"""Finds the workers' addresses, by looking up the names in the settings."""

import asyncio
import socket

from triptych import v1 as pb
from triptych.errors import InvalidRequest, StartupError
from triptych.rpc.addresses import join_address, split_address
from triptych.settings import GatewaySettings

ReplicaKey = tuple["pb.Stage.ValueType", str]  # a stage, and an address that serves it


class Discovery:
    """Service discovery by DNS: each `--*-addresses` name may stand for many replicas."""

    def __init__(self, settings: GatewaySettings, stages: list["pb.Stage.ValueType"]) -> None:
        names_by_stage = {
            pb.STAGE_ENCODER: settings.encoder_addresses,
            pb.STAGE_PREFILL: settings.prefill_addresses,
            pb.STAGE_DECODE: settings.decode_addresses,
        }
        self._names = {stage: names_by_stage[stage] for stage in stages}
        self._resolved: dict[str, list[str]] = {}
        try:
            self._hosts = {
                name: split_address(name) for names in self._names.values() for name in names
            }
        except InvalidRequest as error:
            raise StartupError(f"a worker's address is wrong: {error}") from None

    async def look_up(self) -> set[ReplicaKey]:
        await asyncio.gather(*map(self._resolve, self._hosts))
        return {
            (stage, address)
            for stage, names in self._names.items()
            for name in names
            for address in self._resolved.get(name, ())
        }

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
