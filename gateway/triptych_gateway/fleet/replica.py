"""The gateway's view of one worker."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from grpc_health.v1 import health_pb2, health_pb2_grpc

from triptych import v1 as pb
from triptych.errors import TriptychError, Unauthenticated
from triptych.protocol.names import stage_name
from triptych.rpc.calls import calling
from triptych.rpc.dialer import Dialer
from triptych.rpc.tasks import BackgroundTasks, first_of
from triptych_gateway.fleet.session import Session

logger = logging.getLogger(__name__)

STAGES = (pb.STAGE_ENCODER, pb.STAGE_PREFILL, pb.STAGE_DECODE)
REFRESH_SECONDS = 1.5
# Asked twice, because the first time may have run out while the gateway itself was held up.
DESCRIBE_TIMEOUTS_SECONDS = (6, 1)
SLOW_SECONDS = 1


class Replica:
    def __init__(
        self,
        stage: "pb.Stage.ValueType",
        address: str,
        dialer: Dialer,
        tasks: BackgroundTasks,
        vet: Callable[["Replica"], str],
    ) -> None:
        """`vet` says why a worker that answers cannot be used, if it cannot."""
        self.stage = stage
        self.address = address
        self.dialer = dialer
        self.channel = dialer.channel(address, carries_tokens=stage == pb.STAGE_DECODE)
        self.info = pb.WorkerInfo()
        self.problem = "it has not answered yet"
        self.session = Session(self)
        self.session.end(self.problem)
        self.calls = 0  # in progress, from this gateway
        self.turns = 0  # ever
        self.holders = 0  # requests that may have leases there
        self._tasks = tasks
        self._vet = vet
        self._answers = False
        self._is_serving = False
        self._asking: asyncio.Task[None] | None = None
        self._asked_at = 0.0
        self._turns_when_asked = 0

    def __str__(self) -> str:
        return f"{stage_name(self.stage)} {self.address}"

    @property
    def is_slow(self) -> bool:
        """It may be frozen, so new work goes elsewhere if it can."""
        return bool(self._asking) and time.monotonic() - self._asked_at > SLOW_SECONDS

    @property
    def is_resting(self) -> bool:
        """It is well and unused, so it needs no polls: its streams tell of any change."""
        is_used = self.calls or self.holders or self.turns != self._turns_when_asked
        return self._is_serving and not (self.problem or is_used)

    async def refresh(self) -> None:
        if not self._asking:
            self._asking, self._asked_at = self._tasks.spawn(self._ask()), time.monotonic()
            self._turns_when_asked = self.turns
        await asyncio.wait([self._asking])

    async def clear_cache(self) -> str:
        """Says why it failed, if it did."""
        call = pb.WorkerServiceStub(self.channel).ClearCache
        try:
            async with self.session.call(is_work=False):
                await call(pb.ClearCacheRequest(), metadata=self.dialer.metadata())
        except TriptychError as error:
            return str(error)
        return ""

    def status(self) -> pb.WorkerStatus:
        return pb.WorkerStatus(
            role=self.stage,
            address=self.address,
            healthy=not self.problem,
            problem=self.problem,
            info=self.info if self._answers else None,
        )

    async def _ask(self) -> None:
        try:
            info = await self._describe()
        except TriptychError as error:
            self._answers = False
            self._lose(_why_silent(error))
        else:
            if info.owner.instance_id != self.info.owner.instance_id:
                self.session.end("it has restarted")
            self._answers, self.info = True, info
            if info.stall:
                self._lose(info.stall)
            else:
                self._welcome()
        self._asking = None

    async def _describe(self) -> pb.WorkerInfo:
        async def describe(seconds: float) -> pb.WorkerInfo:
            call, metadata = pb.WorkerServiceStub(self.channel).Describe, self.dialer.metadata()
            with calling():
                return (await call(pb.DescribeRequest(), timeout=seconds, metadata=metadata)).worker

        patient, brief = DESCRIBE_TIMEOUTS_SECONDS
        with suppress(TriptychError):
            return await describe(patient)
        return await describe(brief)

    def _welcome(self) -> None:
        if self.session.ending:
            self.session = Session(self)
            self._tasks.spawn(self._listen(self.session))
        self._report(self._vet(self) or ("it is draining" if self.info.draining else ""))

    async def _listen(self, session: Session) -> None:
        with suppress(TriptychError), calling():
            async with session.cancel_if_lost():
                await first_of([self._hold(session), self._watch_health()])
        if not session.ending:
            self._lose("its connection has broken")

    async def _hold(self, session: Session) -> None:
        """Each end learns at once of the other's death, and the worker frees our leases."""
        call = pb.TransferServiceStub(self.channel).Hold
        request = pb.HoldRequest(holder_prefix=session.id)
        async for _ in call(request, metadata=self.dialer.metadata()):
            pass

    async def _watch_health(self) -> None:
        """It turns off for a drain and for a stuck engine, and the description says which."""
        call = health_pb2_grpc.HealthStub(self.channel).Watch  # type: ignore[attr-defined]
        async for health in call(health_pb2.HealthCheckRequest()):
            self._is_serving = health.status == health.SERVING
            if not self._is_serving:
                await self.refresh()

    def _lose(self, reason: str) -> None:
        self.session.end(reason)
        self._report(reason)

    def _report(self, problem: str) -> None:
        if problem != self.problem:
            level = logging.WARNING if not self.problem and self.session.crashed else logging.INFO
            logger.log(level, "%s: %s", self, problem or "ready")
        self.problem = problem


def _why_silent(error: TriptychError) -> str:
    if isinstance(error, Unauthenticated):
        return "it has another --worker-token"
    if any(word in str(error).lower() for word in ("ssl", "tls", "verification")):
        return f"TLS fails: {error}"
    return f"it does not answer ({error.code})"
