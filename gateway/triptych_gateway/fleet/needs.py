"""What a request asks of its workers, which may be of several models and releases."""

from dataclasses import dataclass

from triptych import v1 as pb
from triptych.protocol.names import modality_name
from triptych_gateway.fleet.replica import Replica


@dataclass(frozen=True)
class WorkerNeeds:
    """What a request asks of the workers that serve it."""

    encoder: bool = False
    context_tokens: int = 0  # its prompt and its longest answer
    # Once an answer has begun, only that model may carry it on.
    model: pb.ModelIdentity | None = None
    modalities: frozenset["pb.Modality.ValueType"] = frozenset()  # besides text and images

    # A worker of the first release cannot serve these two at all.
    has_pages_or_options: bool = False
    has_answer_structure: bool = False
    # In these stages it would give another answer than a later one, so it is a last resort.
    changed_stages: frozenset["pb.Stage.ValueType"] = frozenset()

    def lacking_in(self, replica: Replica) -> str:
        """What the worker cannot take, and what would; empty if it can take the request."""
        if missing := self.modalities.difference(replica.info.capabilities.modalities):
            names = " or ".join(map(modality_name, sorted(missing)))
            return f"{names}: that needs --backend hf, and workers of the gateway's release"
        if not replica.is_first_release:
            return ""
        if replica.stage == pb.STAGE_ENCODER and self.has_pages_or_options:
            return "pages or processor options: that needs workers of the gateway's release"
        if replica.stage != pb.STAGE_ENCODER and self.has_answer_structure:
            return "a format with calls or reasoning: that needs workers of the gateway's release"
        return ""

    def is_last_resort(self, replica: Replica) -> bool:
        return replica.is_first_release and replica.stage in self.changed_stages
