"""The gateway's view of one worker."""

from collections.abc import Iterator
from contextlib import contextmanager

from triptych import v1 as pb
from triptych.errors import TriptychError, Unauthenticated
from triptych.names import stage_name
from triptych.serving.calls import calling
from triptych.serving.dialer import Dialer

DESCRIBE_TIMEOUT_SECONDS = 5
STAGES = (pb.STAGE_ENCODER, pb.STAGE_PREFILL, pb.STAGE_DECODE)


class Replica:
    def __init__(
        self, stage: "pb.Stage.ValueType", address: str, config_digest: str, dialer: Dialer
    ) -> None:
        self.stage = stage
        self.address = address
        self.dialer = dialer
        self.channel = dialer.channel(address)
        self.info = pb.WorkerInfo()
        self.problem = "it has not answered yet"
        self.calls = 0  # in progress, from this gateway
        self.turns = 0  # ever
        self.holders = 0  # requests that may have leases there
        self._config_digest = config_digest
        self._answers = False

    def __str__(self) -> str:
        return f"{stage_name(self.stage)} {self.address}"

    @contextmanager
    def call(self) -> Iterator[None]:
        self.calls += 1
        self.turns += 1
        try:
            with calling(str(self)):
                yield
        finally:
            self.calls -= 1

    async def refresh(self) -> None:
        describe = pb.WorkerServiceStub(self.channel).Describe
        try:
            with calling():
                response = await describe(
                    pb.DescribeRequest(),
                    timeout=DESCRIBE_TIMEOUT_SECONDS,
                    metadata=self.dialer.metadata(),
                )
        except TriptychError as error:
            self._answers, self.problem = False, _why_silent(error)
        else:
            self.info = response.worker
            self._answers, self.problem = True, self._find_problem()

    def status(self) -> pb.WorkerStatus:
        return pb.WorkerStatus(
            role=self.stage,
            address=self.address,
            healthy=not self.problem,
            problem=self.problem,
            info=self.info if self._answers else None,
        )

    def _find_problem(self) -> str:
        if self.stage not in self.info.roles:
            return f"it serves {', '.join(map(stage_name, self.info.roles))}"
        if self.info.model.config_digest != self._config_digest:
            return f"its model, {self.info.model.name}, has other files than the gateway's"
        return "it is draining" if self.info.draining else ""


def _why_silent(error: TriptychError) -> str:
    if isinstance(error, Unauthenticated):
        return "it has another --worker-token"
    if any(word in str(error).lower() for word in ("ssl", "tls", "handshake", "verification")):
        return f"TLS fails: {error}"
    return f"it does not answer ({error.code})"
