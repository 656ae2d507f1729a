"""Finds the workers that can serve one request together."""

from collections.abc import Callable
from dataclasses import dataclass

from triptych import v1 as pb
from triptych.errors import Unavailable
from triptych.models.digests import whole_fingerprint
from triptych.protocol.names import stage_name
from triptych_gateway.fleet.replica import Replica

ListReplicas = Callable[[], list[Replica]]


@dataclass(frozen=True)
class WorkerGroup:
    """The healthy workers that agree with one decode worker on the model and the KV hand-off.

    Its members are looked up at each use, since they may change while a request runs.
    """

    list_replicas: ListReplicas
    decode_info: pb.WorkerInfo  # what the others must agree with

    @property
    def context_tokens(self) -> int:
        replicas = [*self.members(pb.STAGE_PREFILL), *self.members(pb.STAGE_DECODE)]
        return min(replica.info.capabilities.max_context_tokens for replica in replicas)

    def members(self, stage: "pb.Stage.ValueType") -> list[Replica]:
        """Raises `Unavailable`, with the reason, where it would be empty."""
        healthy = _healthy(self.list_replicas(), stage)
        differences = {replica: self._differences(replica) for replica in healthy}
        if agreeing := [replica for replica in healthy if not differences[replica]]:
            return agreeing
        raise Unavailable(
            f"no {stage_name(stage)} worker agrees with decode {self.decode_info.owner.address}: "
            + "; ".join(f"{replica} has {found}" for replica, found in differences.items())
        )

    def same_worker(self, replica: Replica, stage: "pb.Stage.ValueType") -> Replica | None:
        """The replica's own worker in another of its stages, to which no tensor need move."""
        if stage not in replica.info.roles:
            return None
        return next((each for each in self.members(stage) if each.address == replica.address), None)

    def _differences(self, replica: Replica) -> str:
        expected = _traits(self.decode_info, replica.stage)
        return ", ".join(
            f"{name} {value}, not {expected[name]}"
            for name, value in _traits(replica.info, replica.stage).items()
            if name in expected and value != expected[name]
        )


def find_group(list_replicas: ListReplicas, with_encoder: bool, fingerprint: str) -> WorkerGroup:
    """The group of the least busy decode worker that has a whole one.

    With a fingerprint, only workers of that model will do.
    """
    stages = [pb.STAGE_PREFILL, pb.STAGE_ENCODER] if with_encoder else [pb.STAGE_PREFILL]
    decoders = _healthy(list_replicas(), pb.STAGE_DECODE)
    problems = []
    for decode in sorted(decoders, key=lambda replica: replica.busyness):
        if fingerprint and fingerprint != whole_fingerprint(decode.info.model):
            continue
        group = WorkerGroup(list_replicas, decode.info)
        try:
            for stage in stages:
                group.members(stage)
        except Unavailable as problem:
            problems.append(problem)
        else:
            return group
    raise problems[0] if problems else Unavailable("no decode worker has the answer's model")


def _healthy(replicas: list[Replica], stage: "pb.Stage.ValueType") -> list[Replica]:
    known = [replica for replica in replicas if replica.stage == stage]
    if healthy := [replica for replica in known if not replica.problem]:
        return healthy
    reasons = "; ".join(f"{replica.address}: {replica.problem}" for replica in known)
    raise Unavailable(f"no {stage_name(stage)} worker is ready ({reasons or 'none was found'})")


def _traits(info: pb.WorkerInfo, stage: "pb.Stage.ValueType") -> dict[str, object]:
    """What a worker in `stage` must have in common with the rest of its group."""
    traits: dict[str, object] = {
        "weights": info.model.weights_digest,
        "dtype": pb.DataType.Name(info.model.dtype),
    }
    if info.model.whole_weights_digest:  # a worker of the first release has none
        traits["whole weights"] = info.model.whole_weights_digest
    if stage != pb.STAGE_ENCODER:
        traits["back end"] = pb.Backend.Name(info.backend)
        traits["hand-off"] = pb.HandoffKind.Name(info.capabilities.handoff_kind)
        traits["block size"] = info.capabilities.block_size_tokens
    return traits
