"""The gateway's view of one worker: its connection, its health and its load."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context

from grpc_health.v1 import health_pb2, health_pb2_grpc

from triptych import v1 as pb
from triptych.errors import ConnectionFailed, TriptychError, Unauthenticated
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
    """One worker in one stage, at one address. A worker with several stages is several replicas.

    `find_problem` says why a worker that answers still cannot be used, or is empty if it can.
    """

    def __init__(
        self,
        stage: "pb.Stage.ValueType",
        address: str,
        dialer: Dialer,
        tasks: BackgroundTasks,
        find_problem: Callable[["Replica"], str],
    ) -> None:
        self.stage = stage
        self.address = address
        self.dialer = dialer
        self.channel = dialer.channel(address, carries_tokens=stage == pb.STAGE_DECODE)
        self.info = pb.WorkerInfo()  # its last description of itself
        self.problem = "it has not answered yet"  # empty while it can be used
        self.session = Session(str(self))
        self._end_session(self.problem)

        self.active_calls = 0  # from this gateway
        self._others_calls = 0  # as the worker last reported
        self.lease_keepers = 0  # requests that may have leases there

        self._tasks = tasks
        self._find_problem = find_problem
        self._is_answering = False
        self._is_serving = False
        self._is_closed = False
        self._poll: asyncio.Task[None] | None = None
        self._polled_at = 0.0
        self._chosen_at = 0.0

    def __str__(self) -> str:
        return f"{stage_name(self.stage)} {self.address}"

    @property
    def is_slow(self) -> bool:
        """Whether a poll is overdue. It may be frozen, so new work goes elsewhere if it can."""
        return bool(self._poll) and time.monotonic() - self._polled_at > SLOW_SECONDS

    @property
    def load(self) -> int:
        """Its calls from all gateways. Our own count at once, so that a burst is spread."""
        return self.active_calls + self._others_calls

    @property
    def busyness(self) -> tuple[bool, int, float]:
        """A sort key that puts the best choice first. Equally busy replicas take turns."""
        return self.is_slow, self.load, self._chosen_at

    @property
    def is_in_use(self) -> bool:
        return bool(self.active_calls or self.lease_keepers)

    @property
    def needs_polls(self) -> bool:
        """One that is well and unused needs none: its open streams tell of any change."""
        was_chosen = self._chosen_at > self._polled_at
        is_well = self._is_serving and not self.problem
        return self.is_in_use or was_chosen or not is_well

    def mark_chosen(self) -> None:
        """Sends it to the back of the line. By a count, a newcomer would draw a whole burst."""
        self._chosen_at = time.monotonic()

    async def refresh(self) -> None:
        """Asks the worker to describe itself, or joins a poll that is under way."""
        if self._is_closed:
            return
        if not self._poll:
            # In a context of its own, or what it starts would carry the id of whoever asked.
            self._poll = self._tasks.spawn_isolated(self._run_poll(), Context())
            self._polled_at = time.monotonic()
        await asyncio.wait([self._poll])

    async def close(self) -> None:
        """A request that has chosen this replica, and not called it yet, then moves to another."""
        self._is_closed = True
        self.session.end("it has left the fleet", crashed=False)
        if self._poll:
            self._poll.cancel()
        await self.channel.close()

    def status(self) -> pb.WorkerStatus:
        return pb.WorkerStatus(
            role=self.stage,
            address=self.address,
            healthy=not self.problem,
            problem=self.problem,
            info=self.info if self._is_answering else None,
        )

    async def _run_poll(self) -> None:
        try:
            info = await self._describe()
        except TriptychError as error:
            self._is_answering = False
            self._lose(self._explain_silence(error))
        else:
            self._is_answering = True
            self._update(info)
        finally:
            self._poll = None

    async def _describe(self) -> pb.WorkerInfo:
        patient, brief = DESCRIBE_TIMEOUTS_SECONDS
        with suppress(TriptychError):
            return await self._describe_within(patient)
        return await self._describe_within(brief)

    async def _describe_within(self, seconds: float) -> pb.WorkerInfo:
        stub = pb.WorkerServiceStub(self.channel)
        with calling():
            response = await stub.Describe(
                pb.DescribeRequest(), timeout=seconds, metadata=self.dialer.metadata()
            )
        return response.worker

    def _explain_silence(self, error: TriptychError) -> str:
        if isinstance(error, Unauthenticated):
            return "it has another --worker-token; give every service the same one"
        if isinstance(error, ConnectionFailed) and self.dialer.uses_tls:
            return f"it does not answer over TLS: {error}"  # gRPC's words name a bad certificate
        return f"it does not answer ({error.code})"

    def _update(self, info: pb.WorkerInfo) -> None:
        if info.owner.instance_id != self.info.owner.instance_id:
            self._end_session("it has restarted")
        self.info = info
        if info.stall:
            self._lose(info.stall)
            return
        problem = self._find_problem(self)
        if self.session.has_ended and not problem:
            self.session = Session(str(self))
            self._tasks.spawn_isolated(self._watch(self.session))
        self.session.adapters = set(info.adapters)
        self._set_problem(problem or ("it is draining" if info.draining else ""))

    async def _watch(self, session: Session) -> None:
        """Keeps its streams open for as long as the session lasts. A broken one ends it."""
        with suppress(TriptychError), calling():
            async with session.cancel_if_lost():
                streams = [self._hold(session), self._watch_health(), self._watch_load()]
                if self.stage == pb.STAGE_DECODE:
                    streams.append(self._read_feed(session))
                await first_of(streams)
        if not session.has_ended:
            self._lose("its connection has broken")

    async def _read_feed(self, session: Session) -> None:
        stub = pb.DecodeServiceStub(self.channel)
        request = pb.FeedRequest(feed_id=session.feed.id)
        await session.feed.distribute(stub.Feed(request, metadata=self.dialer.metadata()))

    async def _watch_load(self) -> None:
        stub = pb.WorkerServiceStub(self.channel)
        async for report in stub.WatchLoad(pb.WatchLoadRequest(), metadata=self.dialer.metadata()):
            self._others_calls = max(0, report.active_requests - self.active_calls)

    async def _hold(self, session: Session) -> None:
        """Each end learns at once of the other's death, and the worker then frees our leases."""
        stub = pb.TransferServiceStub(self.channel)
        request = pb.HoldRequest(holder_prefix=session.id)
        async for _ in stub.Hold(request, metadata=self.dialer.metadata()):
            pass

    async def _watch_health(self) -> None:
        """Health turns off for a drain and for a stuck engine, and the description says which."""
        watch = health_pb2_grpc.HealthStub(self.channel).Watch  # type: ignore[attr-defined]
        async for health in watch(health_pb2.HealthCheckRequest()):
            self._is_serving = health.status == health.SERVING
            if not self._is_serving:
                await self.refresh()

    def _lose(self, reason: str) -> None:
        self._end_session(reason)
        self._set_problem(reason)

    def _end_session(self, reason: str) -> None:
        self.session.end(reason, crashed=not self.info.draining)

    def _set_problem(self, problem: str) -> None:
        if problem != self.problem:
            has_just_crashed = self.session.crashed and not self.problem
            level = logging.WARNING if has_just_crashed else logging.INFO
            logger.log(level, "%s: %s", self, problem or "ready")
        self.problem = problem
