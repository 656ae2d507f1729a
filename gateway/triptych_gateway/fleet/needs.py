"""What a request asks of its workers, which may be of several models."""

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

    def lacking_in(self, replica: Replica) -> str:
        """What the worker cannot take, and what would; empty if it can take the request."""
        if missing := self.modalities.difference(replica.info.capabilities.modalities):
            return f"{' or '.join(map(modality_name, sorted(missing)))}: that needs --backend hf"
        return ""
