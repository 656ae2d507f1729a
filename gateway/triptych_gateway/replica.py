"""The gateway's view of one worker."""

from collections.abc import Iterator
from contextlib import contextmanager

from triptych import v1 as pb
from triptych.errors import TriptychError
from triptych.names import stage_name
from triptych.serving.calls import calling, open_channel

DESCRIBE_TIMEOUT_SECONDS = 5
STAGES = (pb.STAGE_ENCODER, pb.STAGE_PREFILL, pb.STAGE_DECODE)


class Replica:
    def __init__(self, stage: "pb.Stage.ValueType", address: str, config_digest: str) -> None:
        self.stage = stage
        self.address = address
        self.channel = open_channel(address)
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
                response = await describe(pb.DescribeRequest(), timeout=DESCRIBE_TIMEOUT_SECONDS)
        except TriptychError as error:
            self._answers, self.problem = False, f"it does not answer ({error.code})"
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
