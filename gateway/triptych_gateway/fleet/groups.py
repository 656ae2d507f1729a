"""Finds the workers that can serve one request together."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from triptych import v1 as pb
from triptych.errors import Unavailable
from triptych.models.digests import whole_fingerprint
from triptych.protocol.names import stage_name
from triptych_gateway.fleet.needs import WorkerNeeds
from triptych_gateway.fleet.replica import Replica

ListReplicas = Callable[[], list[Replica]]


@dataclass(frozen=True)
class WorkerGroup:
    """The healthy workers that agree with one of the last stage on the model and the KV hand-off.

    A worker whose KV pool is too small for the request, or that cannot take all that it holds, is
    no member. The members are looked up at each use, since they may change while a request runs.
    """

    list_replicas: ListReplicas
    leader: pb.WorkerInfo  # what the others must agree with
    needs: WorkerNeeds

    @property
    def context_tokens(self) -> int:
        """The longest request that some prefill worker and some decode worker both hold."""
        return min(
            max(map(_context_of, self.members(stage))) for stage in self.needs.language_stages
        )

    def members(self, stage: "pb.Stage.ValueType") -> list[Replica]:
        """Raises `Unavailable`, with the reason, where it would be empty."""
        able = self._agreeing(stage)
        if stage == pb.STAGE_ENCODER:
            return able
        tokens = self.needs.context_tokens
        if large_enough := [replica for replica in able if _context_of(replica) >= tokens]:
            return large_enough
        raise Unavailable(f"no {stage_name(stage)} worker that is ready holds {tokens} tokens")

    def _agreeing(self, stage: "pb.Stage.ValueType") -> list[Replica]:
        healthy = _healthy(self.list_replicas(), stage)
        differences = {replica: self._differences(replica) for replica in healthy}
        if agreeing := [replica for replica in healthy if not differences[replica]]:
            return agreeing
        leader = f"{stage_name(self.needs.language_stages[-1])} {self.leader.owner.address}"
        raise Unavailable(
            f"no {stage_name(stage)} worker agrees with {leader}: "
            + "; ".join(f"{replica} has {found}" for replica, found in differences.items())
        )

    def agrees_with(self, replica: Replica) -> bool:
        return not self._differences(replica)

    def same_worker(self, replica: Replica, stage: "pb.Stage.ValueType") -> Replica | None:
        """The replica's own worker in another of its stages, to which no tensor need move."""
        if stage not in replica.info.roles:
            return None
        return next((each for each in self.members(stage) if each.address == replica.address), None)

    def _differences(self, replica: Replica) -> str:
        expected = _traits(self.leader, replica.stage)
        return ", ".join(
            f"{name} {value}, not {expected[name]}"
            for name, value in _traits(replica.info, replica.stage).items()
            if name in expected and value != expected[name]
        )


def find_groups(list_replicas: ListReplicas, needs: WorkerNeeds) -> Iterator[WorkerGroup]:
    """Each group that can serve a request, from that of the last stage's least busy worker on.

    Raises `Unavailable`, with the reason, if there is none.
    """
    leaders = _healthy(list_replicas(), needs.language_stages[-1])
    wanted = needs.model and whole_fingerprint(needs.model)
    found: list[WorkerGroup] = []
    problems = []
    for leader in sorted(leaders, key=lambda replica: replica.busyness):
        is_other_model = wanted and wanted != whole_fingerprint(leader.info.model)
        if is_other_model or any(group.agrees_with(leader) for group in found):
            continue
        group = WorkerGroup(list_replicas, leader.info, needs)
        try:
            for stage in needs.stages:
                group.members(stage)
        except Unavailable as problem:
            problems.append(str(problem))
        else:
            found.append(group)
            yield group
    if not found:
        raise Unavailable(problems[0] if problems else "no decode worker has the answer's model")


def _context_of(replica: Replica) -> int:
    return replica.info.capabilities.max_context_tokens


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
        "whole weights": info.model.whole_weights_digest,
        "dtype": pb.DataType.Name(info.model.dtype),
        "quantization": info.model.quantization or "none",
    }
    if stage != pb.STAGE_ENCODER:
        traits["back end"] = pb.Backend.Name(info.backend)
        traits["hand-off"] = pb.HandoffKind.Name(info.capabilities.handoff_kind)
        traits["block size"] = info.capabilities.block_size_tokens
        if info.backend_version:
            traits["back end version"] = info.backend_version
    return traits
