"""What a request asks of its workers, which may be of several models."""

from dataclasses import dataclass

from triptych import v1 as pb


@dataclass(frozen=True)
class WorkerNeeds:
    """What a request asks of the workers that serve it."""

    encoder: bool = False
    context_tokens: int = 0  # its prompt and its longest answer
    # Once an answer has begun, only that model may carry it on.
    model: pb.ModelIdentity | None = None
