"""Keeps the list of workers up to date, and says whether they can serve a request."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from statistics import fmean

from triptych import v1 as pb
from triptych.errors import Mismatch, TriptychError, Unavailable
from triptych.models.checkpoint import Checkpoint
from triptych.protocol.names import stage_name
from triptych.rpc.dialer import Dialer
from triptych.rpc.tasks import BackgroundTasks
from triptych.settings import GatewaySettings
from triptych_gateway.fleet.capacity import CapacityCheck
from triptych_gateway.fleet.discovery import Discovery, ReplicaKey
from triptych_gateway.fleet.groups import WorkerGroup, find_groups
from triptych_gateway.fleet.model_check import ModelCheck
from triptych_gateway.fleet.needs import WorkerNeeds
from triptych_gateway.fleet.replica import REFRESH_SECONDS, Replica
from triptych_gateway.fleet.worker_client import WorkerClient

logger = logging.getLogger(__name__)

STATUS_SECONDS = 2  # after this, a silent worker is shown as it last was
OUTAGE_POLL_SECONDS = 0.2


class Fleet:
    """All the workers that this gateway knows of, healthy or not."""

    def __init__(
        self, settings: GatewaySettings, checkpoint: Checkpoint, tasks: BackgroundTasks
    ) -> None:
        self._own_context_tokens = self._context_tokens = checkpoint.context_tokens
        self._model = ModelCheck(checkpoint, settings.allowed_weights)
        self._capacity = CapacityCheck(checkpoint, settings)
        self._dialer = Dialer(settings)
        self.stages = checkpoint.stages
        self._discovery = Discovery(settings, self.stages)
        self._recovery_seconds = settings.recovery_seconds
        self._tasks = tasks
        self._replicas: dict[ReplicaKey, Replica] = {}
        # When a request could last have been served: one without an encoder, and one with.
        self._last_whole = {False: -math.inf, True: -math.inf}

    def replicas(self) -> list[Replica]:
        return [self._replicas[key] for key in sorted(self._replicas)]

    def healthy(self, stage: "pb.Stage.ValueType") -> list[Replica]:
        return [each for each in self.replicas() if each.stage == stage and not each.problem]

    def count_healthy(self, stage: "pb.Stage.ValueType") -> int:
        return len(self.healthy(stage))

    def models(self) -> list[pb.ModelIdentity]:
        """Those that could answer a request now."""
        with suppress(Unavailable):
            return [group.leader.model for group in self._groups(WorkerNeeds())]
        return []

    def backlog_seconds(self, stage: "pb.Stage.ValueType") -> float:
        """As of the last `refresh`."""
        return backlog_seconds(self.healthy(stage), stage)

    def pool_tokens(self, stage: "pb.Stage.ValueType") -> list[int]:
        """The size of each healthy worker's KV pool."""
        return [replica.info.capabilities.pool_tokens for replica in self.healthy(stage)]

    def context_tokens(self) -> int:
        """The longest request that the fleet can serve. During an outage it is as it last was."""
        with suppress(Unavailable):
            groups = self._groups(WorkerNeeds())
            self._context_tokens = max(group.context_tokens for group in groups)
        return min(self._context_tokens, self._own_context_tokens)

    def is_context_reduced(self) -> bool:
        """Whether a worker that holds longer requests than those that are ready is away."""
        away = [each.info.capabilities for each in self.replicas() if each.problem]
        longest = max((each.max_context_tokens for each in away), default=0)
        return self.context_tokens() < min(longest, self._own_context_tokens)

    async def wait_for_group(self, needs: WorkerNeeds) -> WorkerGroup:
        """Workers that can serve a request together.

        It waits out an outage for `--recovery-seconds` from its start, and then fails at once.
        """
        started = time.monotonic()
        while True:
            try:
                return self._find_group(needs)
            except Unavailable:
                # The fleet may be whole, and only lack a worker that is large enough.
                outage_start = min(started, self._last_whole[needs.encoder])
                if time.monotonic() - outage_start > self._recovery_seconds:
                    raise
            await asyncio.sleep(OUTAGE_POLL_SECONDS)

    def problem(self) -> str:
        """Why a request that needs every stage cannot be served; empty when it can."""
        try:
            self._find_group(WorkerNeeds(encoder=False))
            self._find_group(WorkerNeeds(encoder=True))
        except Unavailable as error:
            return str(error)
        return ""

    async def refresh(self) -> None:
        """Asks each worker to describe itself."""
        with suppress(TimeoutError):
            async with asyncio.timeout(STATUS_SECONDS):
                await asyncio.gather(*(replica.refresh() for replica in self.replicas()))

    async def statuses(self) -> list[pb.WorkerStatus]:
        await self.refresh()
        return [replica.status() for replica in self.replicas()]

    async def clear_caches(self) -> int:
        """Tries every worker, even after a failure, and says how many there are."""
        one_for_each_worker = {replica.address: replica for replica in self.replicas()}.values()
        outcomes = await asyncio.gather(*map(_try_to_clear, one_for_each_worker))
        if problems := [problem for problem in outcomes if problem]:
            raise Unavailable(f"not every cache was cleared: {'; '.join(problems)}")
        return len(one_for_each_worker)

    async def meet(self) -> None:
        """Finds the workers and asks each to describe itself, once."""
        await self._discover()
        await self.refresh()

    async def watch(self, report_ready: Callable[[bool], Awaitable[None]]) -> None:
        while True:
            await self._discover()
            await report_ready(not self.problem())
            await asyncio.sleep(REFRESH_SECONDS)

    async def close(self) -> None:
        for replica in self._replicas.values():
            await replica.close()

    def _groups(self, needs: WorkerNeeds) -> Iterator[WorkerGroup]:
        """No request needs a stage that its model lacks."""
        encoder = needs.encoder and pb.STAGE_ENCODER in self.stages
        decode = pb.STAGE_DECODE in self.stages
        return find_groups(self.replicas, replace(needs, encoder=encoder, decode=decode))

    def _find_group(self, needs: WorkerNeeds) -> WorkerGroup:
        try:
            group = next(self._groups(needs))
        except Unavailable as error:
            if self._was_replaced(needs.model):  # no wait will bring the old model back
                raise Mismatch("the workers' model was replaced during the answer") from error
            raise
        self._last_whole[needs.encoder] = time.monotonic()
        return group

    def _was_replaced(self, model: pb.ModelIdentity | None) -> bool:
        """Whether the fleet is whole, but only with other models than this one."""
        if model is None or self.problem():
            return False
        try:
            next(self._groups(WorkerNeeds(encoder=True, model=model)))
        except Unavailable:
            return True
        return False

    def _find_problem(self, replica: Replica) -> str:
        info = replica.info
        if replica.stage not in info.roles:
            return f"it serves {', '.join(map(stage_name, info.roles))}"
        if difference := self._model.difference(info):
            return difference
        is_joining = replica.problem and not info.draining
        if is_joining and (shortfall := self._capacity.shortfall(info.capabilities)):
            logger.warning("%s: %s", replica, shortfall)
        return ""

    async def _discover(self) -> None:
        found = await self._discovery.look_up()
        for key in found - self._replicas.keys():
            replica = Replica(*key, self._dialer, self._tasks, self._find_problem)
            self._replicas[key] = replica
            self._tasks.spawn(self._follow(replica))
        for key in self._replicas.keys() - found:
            del self._replicas[key]

    async def _follow(self, replica: Replica) -> None:
        """Polls a replica until it has left DNS and its calls and leases, which end later, have."""
        key = replica.stage, replica.address
        while self._replicas.get(key) is replica or replica.is_in_use:
            if replica.needs_polls:
                await replica.refresh()
            await asyncio.sleep(REFRESH_SECONDS)
        await replica.close()


async def _try_to_clear(replica: Replica) -> str:
    """Says why it failed, or is empty."""
    try:
        await WorkerClient.of(replica).clear_cache()
    except TriptychError as error:
        return str(error)
    return ""


def backlog_seconds(workers: list[Replica], stage: "pb.Stage.ValueType") -> float:
    """How long a stage's workers would take over the work that waits for them alone."""
    reports = [each for worker in workers for each in worker.info.load.backlogs]
    backlogs = [each for each in reports if each.stage == stage]
    rates = [each.tokens_per_second for each in backlogs if each.tokens_per_second]
    if not rates:
        return 0
    # A worker that has done no work yet is taken to be as fast as the others.
    return sum(each.tokens for each in backlogs) / (fmean(rates) * len(backlogs))
