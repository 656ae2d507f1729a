"""What the encoder, prefill and decode processes have in common."""

import logging
import os
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Protocol

import torch

from triptych import v1 as pb
from triptych.errors import StartupError
from triptych.memory.pool import Pool
from triptych.models.checkpoint import Checkpoint
from triptych.models.digests import digest_text
from triptych.models.prompt_check import check_prompt
from triptych.protocol.names import stage_name
from triptych.protocol.version import PROTOCOL_VERSION
from triptych.rpc.addresses import advertised_host, is_loopback, join_address
from triptych.rpc.admission import QueueLimit, Reservation
from triptych.rpc.credentials import with_worker_token
from triptych.rpc.interceptor import Context
from triptych.rpc.server import Server
from triptych.runner.fast_paths import FastPaths
from triptych.settings import BACKEND_REASON, EmbeddingPoolSettings, WorkerSettings
from triptych.telemetry.requests import RequestRecord, current_request, serving
from triptych.transfer.agent import NixlAgent
from triptych.transfer.leases import Leases
from triptych.transfer.redeemer import TicketRedeemer
from triptych.transfer.service import TransferService
from triptych.transfer.tensor_specs import DATA_TYPES
from triptych.workers.active_requests import ActiveRequests, StageCall
from triptych.workers.adapters import AdapterStore
from triptych.workers.device import Device, device_id
from triptych.workers.metrics import WorkerMetrics
from triptych.workers.watchdog import Watchdog

logger = logging.getLogger(__name__)

# Gateways may send requests until they learn that a worker drains, which can take 1.5 s.
QUIET_SECONDS = 2
PROBE_BYTES = 16 * 2**20


class WorkerStage(Protocol):
    """What a worker needs from each thing that it runs, whether an encoder or a back end."""

    def describe(self) -> pb.WorkerInfo:
        """The fields of the worker's description that this stage knows."""

    def backlogs(self) -> list[pb.Backlog]:
        """What waits for it. Unlike `describe`, this is called on the event loop only."""

    def match_prefix(self, prompt: pb.Prompt) -> int: ...

    async def clear_cache(self) -> None: ...


class Worker(pb.WorkerServiceServicer):
    """One process that serves one or more stages.

    It owns what they share: the device, the pools, the gRPC server, the leases and the NIXL agent.
    It also answers WorkerService.
    """

    def __init__(self, roles: list["pb.Stage.ValueType"], settings: WorkerSettings) -> None:
        if not (is_loopback(settings.host) or settings.tls_client_ca):
            settings = with_worker_token(settings)
        self.checkpoint = Checkpoint.from_settings(settings)
        self.roles = roles = _needed_roles(roles, self.checkpoint)
        self.stages: list[WorkerStage] = []  # an encoder, a back end, or both
        self.settings = settings
        self.host = settings.advertise_host or advertised_host(settings.host)
        self._owner = pb.Owner(instance_id=secrets.token_hex(8))
        self._pools: list[Pool] = []
        self._active_requests = ActiveRequests()
        self.fast_paths = FastPaths(settings.fast_paths)
        # Reading these loads the processor, so a bad one fails now and no request waits for it.
        logger.debug("answers end at the tokens %s", sorted(self.checkpoint.eos_token_ids))
        self.device = Device(settings, self.checkpoint.context_tokens, roles)
        self._device_id = device_id(self.device.torch)
        self.model = _identify(self.checkpoint, self.device)
        self.adapters = AdapterStore(
            self.checkpoint, self.device.dtype, roles, settings.max_cpu_loras
        )
        self.server = Server(settings, settings.worker_token, "--worker-token")
        self.watchdog = Watchdog(settings.step_timeout_seconds, self.server.set_healthy)
        self._queue = QueueLimit("tokens", "--max-queued-tokens", self._queue_tokens)
        self._nixl_thread = self.device.new_thread("nixl")
        self._agent = NixlAgent(
            self._owner.instance_id,
            self._nixl_thread,
            is_loopback(settings.host),
            self.device.is_gpu,
        )
        self.leases = Leases(
            self._owner,
            self.model.fingerprint,
            settings.lease_ttl_seconds,
            readable=settings.transfer == "read",
            whole_weights_digest=self.model.whole_weights_digest,
        )
        self._metrics = WorkerMetrics(roles, self.describe)
        self._metrics_address = ""
        self._scratch = Pool("probe", 1, {"probe": (PROBE_BYTES,)}, torch.uint8, self.device.torch)
        self.transfers = TransferService(self._agent, self.leases, self._scratch)
        self.redeemer = TicketRedeemer(
            self._agent,
            self.leases,
            settings,
            self.server.tasks,
            self._metrics.transfers,
            self._scratch,
        )

    async def register(self, pool: Pool) -> Pool:
        """Make a pool reachable by NIXL, and list it in the worker's description."""
        # Touched now, so that no request waits for page faults and memory stays level under load.
        await self.device.run(pool.rows.zero_)
        await self._agent.register(pool)
        self._pools.append(pool)
        size = pool.rows.nbytes / 2**20
        logger.info("%s pool: %d rows, %.0f MiB", pool.name, pool.allocator.capacity, size)
        return pool

    async def embedding_pool(self, settings: EmbeddingPoolSettings) -> Pool:
        """The process's one embedding pool, so that its prefill can read what its encoder wrote."""
        for pool in self._pools:
            if pool.name == "embeddings":
                return pool
        if not self.checkpoint.family.encoders:
            settings = settings.model_copy(update={"embedding_pool_tokens": 1})
        shapes = self.checkpoint.family.embedding_shapes
        return await self.register(self.device.embedding_pool(settings, shapes))

    @asynccontextmanager
    async def serving(self) -> AsyncIterator["Worker"]:
        """Serve until the block ends, and then drain. Add the stages and their services first."""
        for servicer in (self, self.transfers):
            self.server.add(servicer)
        await self._agent.register(self._scratch)
        self.server.tasks.spawn(self._agent.relay_log())
        self.server.tasks.spawn(self._agent.forget_departed_peers())
        for name, thread in [("model", self.device.thread), ("NIXL agent", self._nixl_thread)]:
            self.server.tasks.spawn(self.watchdog.watch(name, thread.activity))
        if self.device.share:
            self.device.share.finish_loading()
        settings = self.settings
        with self._metrics.serve(settings.host, settings.metrics_port) as metrics_port:
            self._metrics_address = join_address(self.host, metrics_port)
            self._owner.address = join_address(self.host, await self.server.start(settings.port))
            await self.server.set_healthy(True)
            logger.info("serving as %s, on %s", self._owner.address, self.device.torch)
            try:
                yield self
            finally:
                await self.server.drain(self._is_busy, QUIET_SECONDS)
                await self.server.stop()
                await self.redeemer.close()
                if self.device.share:
                    self.device.share.close()

    @contextmanager
    def handling(
        self, stage: "pb.Stage.ValueType", request_id: str, tokens: int = 0
    ) -> Iterator[Reservation]:
        """Count, log and admit one request. Yields its reservation in the queue.

        It has a record of its own, because a deferred encode outlives its call.
        """
        call = current_request()
        call.given_id = call.given_id or request_id
        record = RequestRecord(call.route, call.caller, call.id, work=call.work)
        try:
            with (
                self._active_requests.one_more(
                    StageCall(stage, request_id or call.own_id, call.work)
                ),
                serving(record),
                self._queue.reserve() as reservation,
            ):
                reservation.add_leaving_room(tokens)
                yield reservation
        finally:
            self._metrics.count_request(record.code)

    async def MeasureLink(
        self, request: pb.MeasureLinkRequest, context: Context
    ) -> pb.MeasureLinkResponse:
        return await self.redeemer.measure(request.source_address)

    async def MatchPrefix(
        self, request: pb.MatchPrefixRequest, context: Context
    ) -> pb.MatchPrefixResponse:
        check_prompt(request.prompt, self.checkpoint)
        cached = max(stage.match_prefix(request.prompt) for stage in self.stages)
        return pb.MatchPrefixResponse(cached_tokens=cached)

    async def ClearCache(
        self, request: pb.ClearCacheRequest, context: Context
    ) -> pb.ClearCacheResponse:
        for stage in self.stages:
            await stage.clear_cache()
        return pb.ClearCacheResponse()

    async def ReceiveAdapter(
        self, pieces: AsyncIterator[pb.ReceiveAdapterRequest], context: Context
    ) -> pb.ReceiveAdapterResponse:
        await self.adapters.receive(pieces)
        return pb.ReceiveAdapterResponse()

    async def SyncAdapters(
        self, request: pb.SyncAdaptersRequest, context: Context
    ) -> pb.SyncAdaptersResponse:
        return pb.SyncAdaptersResponse(records=self.adapters.sync(request.records))

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.DescribeResponse:
        info = self.describe()
        info.adapters.extend(self.adapters.digests)
        backlogs = [backlog for stage in self.stages for backlog in stage.backlogs()]
        info.load.backlogs.extend(each for each in backlogs if each.stage in self.roles)
        return pb.DescribeResponse(worker=info)

    async def WatchLoad(
        self, request: pb.WatchLoadRequest, context: Context
    ) -> AsyncIterator[pb.WatchLoadResponse]:
        async for count in self._active_requests.watch():
            yield pb.WatchLoadResponse(active_requests=count)

    def describe(self) -> pb.WorkerInfo:
        pools = [
            pb.PoolUsage(
                name=pool.name,
                used_rows=pool.allocator.used,
                total_rows=pool.allocator.capacity,
                stranded_rows=pool.allocator.stranded,
                cached_rows=pool.allocator.cached,
            )
            for pool in self._pools
        ]
        info = pb.WorkerInfo(
            roles=self.roles,
            owner=self._owner,
            pid=os.getpid(),
            device=str(self.device.torch),
            device_id=self._device_id,
            model=self.model,
            capabilities=pb.Capabilities(lease_ttl_seconds=self.leases.ttl_seconds),
            protocol_version=PROTOCOL_VERSION,
            load=pb.Load(
                leases=len(self.leases),
                pools=pools,
                rows_received=self.redeemer.rows_received,
            ),
            backend_reason=os.environ.get(BACKEND_REASON, ""),
            draining=self.server.draining,
            stall=self.watchdog.stall,
            metrics_address=self._metrics_address,
            fast_paths=[
                pb.FastPath(name=name, in_use=not problem, problem=problem)
                for name, problem in self.fast_paths.problems.items()
            ],
        )
        info.load.MergeFrom(self._active_requests.load())
        for stage in self.stages:
            stage_info = stage.describe()
            # A merge overwrites numbers, so first add up the one that several stages count.
            stage_info.load.batches += info.load.batches
            info.MergeFrom(stage_info)
        info.capabilities.modalities.extend(filter(None, self.checkpoint.family.encoders))
        return info

    def _queue_tokens(self) -> int:
        """The queue's limit: the tokens that can run at once, plus both of a gateway's queues."""
        info = self.stages[-1].describe().capabilities
        running_tokens = max(info.pool_tokens, info.max_image_tokens)
        queued_tokens = self.settings.queued_tokens(info.pool_tokens)
        return (running_tokens + 2 * queued_tokens) * len(self.roles)

    def _is_busy(self) -> bool:
        return bool(self._active_requests.calls or len(self.leases) or self.transfers.writes)


def _needed_roles(
    roles: list["pb.Stage.ValueType"], checkpoint: Checkpoint
) -> list["pb.Stage.ValueType"]:
    if needed := [role for role in roles if role in checkpoint.stages]:
        return needed
    reason = "has no tower" if pb.STAGE_ENCODER in roles else "pools, and writes no answers"
    raise StartupError(f"{checkpoint.name} {reason}, so it needs no {stage_name(roles[0])} worker")


def _identify(checkpoint: Checkpoint, device: Device) -> pb.ModelIdentity:
    identity = f"{checkpoint.config_digest} {checkpoint.weights_digest} {device.dtype}"
    identity = f"{identity} {device.quantization}".strip()
    return pb.ModelIdentity(
        name=checkpoint.name,
        config_digest=checkpoint.pairing_digest,
        weights_digest=checkpoint.weights_digest,
        dtype=DATA_TYPES[device.dtype],
        quantization=device.quantization,
        fingerprint=digest_text(identity),
        whole_weights_digest=checkpoint.whole_weights_digest,
        commit=checkpoint.commit or "",
        weights_origins=checkpoint.weights_origins,
    )
