"""What a stack's status says of the hardware under each stage."""

from collections import Counter
from dataclasses import dataclass

from triptych import v1 as pb
from triptych.protocol.names import stage_name

STAGES = ("encoder", "prefill", "decode")


@dataclass(frozen=True)
class RunningWorkers:
    """The healthy workers of a stack, at one moment."""

    status: pb.StatusResponse

    def of(self, stage: str) -> list[pb.WorkerInfo]:
        workers = self.status.workers
        return [each.info for each in workers if each.healthy and stage_name(each.role) == stage]

    def devices(self, stage: str) -> set[str]:
        """Workers that share a device are no faster than one, so devices are what is counted."""
        return {info.device_id or f"{info.owner.address} {info.device}" for info in self.of(stage)}

    def work_seconds(self, stage: str) -> float:
        return sum(getattr(info.load.work, f"{stage}_seconds") for info in self.of(stage))

    @property
    def is_idle(self) -> bool:
        return not any(each.info.load.active_requests for each in self.status.workers)

    @property
    def runs_sglang(self) -> bool:
        return any(info.backend == pb.BACKEND_SGLANG for info in self.of("decode"))

    def most_rate(self, costs: dict[str, float]) -> float:
        """The requests a second that fill the busiest device, given each stage's seconds."""
        seconds: Counter[str] = Counter()
        for stage, cost in costs.items():
            devices = self.devices(stage)
            seconds.update(dict.fromkeys(devices, cost / len(devices)))
        return 1 / max(seconds.values())
