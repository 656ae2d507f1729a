"""What a request asks of its workers, which may be of several models."""

from dataclasses import dataclass

from triptych import v1 as pb
from triptych_gateway.fleet.adapter_files import ServedAdapter


@dataclass(frozen=True)
class WorkerNeeds:
    """What a request asks of the workers that serve it."""

    encoder: bool = False
    context_tokens: int = 0  # its prompt and its longest answer
    # Once an answer has begun, only that model may carry it on.
    model: pb.ModelIdentity | None = None
    adapter: ServedAdapter | None = None
    decode: bool = True

    @property
    def language_stages(self) -> list["pb.Stage.ValueType"]:
        return [pb.STAGE_PREFILL, pb.STAGE_DECODE] if self.decode else [pb.STAGE_PREFILL]

    @property
    def stages(self) -> list["pb.Stage.ValueType"]:
        return [*self.language_stages, *([pb.STAGE_ENCODER] if self.encoder else [])]

    def adapter_for(self, stage: "pb.Stage.ValueType") -> ServedAdapter | None:
        """The adapter that a worker in this stage must hold, if any."""
        if stage == pb.STAGE_ENCODER and self.adapter and not self.adapter.message.encoder_digest:
            return None
        return self.adapter
