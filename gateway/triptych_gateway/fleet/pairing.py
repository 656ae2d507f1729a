"""Pairs workers that agree, and picks among them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from triptych import v1 as pb
from triptych.errors import Unavailable
from triptych.protocol.names import stage_name
from triptych_gateway.fleet.replica import Replica

# How many more calls than the least busy a worker may have and still be chosen for its cache.
# An encoder's hits do not queue, and decode runs its calls in one batch.
SPARE_CALLS = {pb.STAGE_ENCODER: 16, pb.STAGE_PREFILL: 4, pb.STAGE_DECODE: 8}


@dataclass(frozen=True)
class Route:
    """The workers that agree with one decode worker. Each is picked only when it is needed."""

    replicas: Callable[[], list[Replica]]
    anchor: pb.WorkerInfo

    def best(
        self,
        stage: "pb.Stage.ValueType",
        failures: Counter[Replica],
        is_cut_off: Callable[[Replica], bool] = lambda replica: False,
    ) -> list[Replica]:
        """The least busy first, without the cut off, the suspect and the far busier."""
        candidates = self.candidates(stage)
        candidates = [each for each in candidates if not is_cut_off(each)] or candidates
        ranked = sorted(candidates, key=lambda each: (failures[each], _busyness(each)))
        first = ranked[0]
        return [
            each
            for each in ranked
            if (failures[each], each.is_slow) == (failures[first], first.is_slow)
            and each.calls <= first.calls * 1.5 + SPARE_CALLS[stage]
        ]

    def beside(self, replica: Replica, stage: "pb.Stage.ValueType") -> Replica | None:
        """The same worker in another of its roles, where tensors need not move."""
        if stage not in replica.info.roles:
            return None
        return next(
            (each for each in self.candidates(stage) if each.address == replica.address), None
        )

    @property
    def context_tokens(self) -> int:
        replicas = [*self.candidates(pb.STAGE_PREFILL), *self.candidates(pb.STAGE_DECODE)]
        return min(replica.info.capabilities.max_context_tokens for replica in replicas)

    def candidates(self, stage: "pb.Stage.ValueType") -> list[Replica]:
        healthy = _healthy(self.replicas(), stage)
        differences = {replica: self._differences(replica) for replica in healthy}
        if agreeing := [replica for replica in healthy if not differences[replica]]:
            return agreeing
        raise Unavailable(
            f"no {stage_name(stage)} worker agrees with decode {self.anchor.owner.address}: "
            + "; ".join(f"{replica} has {found}" for replica, found in differences.items())
        )

    def _differences(self, replica: Replica) -> str:
        expected = _traits(self.anchor, replica.stage)
        return ", ".join(
            f"{name} {value}, not {expected[name]}"
            for name, value in _traits(replica.info, replica.stage).items()
            if value != expected[name]
        )


def find_route(
    replicas: Callable[[], list[Replica]], with_encoder: bool, fingerprint: str
) -> Route:
    """With a fingerprint, only that model will do."""
    stages = [pb.STAGE_PREFILL, pb.STAGE_ENCODER] if with_encoder else [pb.STAGE_PREFILL]
    problems = []
    for decode in sorted(_healthy(replicas(), pb.STAGE_DECODE), key=_busyness):
        if fingerprint not in ("", decode.info.model.fingerprint):
            continue
        route = Route(replicas, decode.info)
        try:
            for stage in stages:
                route.candidates(stage)
        except Unavailable as problem:
            problems.append(problem)
        else:
            return route
    raise problems[0] if problems else Unavailable("no decode worker has the answer's model")


def _healthy(replicas: list[Replica], stage: "pb.Stage.ValueType") -> list[Replica]:
    known = [replica for replica in replicas if replica.stage == stage]
    if healthy := [replica for replica in known if not replica.problem]:
        return healthy
    reasons = "; ".join(f"{replica.address}: {replica.problem}" for replica in known)
    raise Unavailable(f"no {stage_name(stage)} worker is ready ({reasons or 'none was found'})")


def _busyness(replica: Replica) -> tuple[bool, int, int]:
    return replica.is_slow, replica.calls, replica.turns


def _traits(info: pb.WorkerInfo, stage: "pb.Stage.ValueType") -> dict[str, object]:
    """What a worker in `stage` must have in common with the rest of a route."""
    traits: dict[str, object] = {
        "weights": info.model.weights_digest,
        "dtype": pb.DataType.Name(info.model.dtype),
    }
    if stage != pb.STAGE_ENCODER:
        traits["back end"] = pb.Backend.Name(info.backend)
        traits["hand-off"] = pb.HandoffKind.Name(info.capabilities.handoff_kind)
        traits["block size"] = info.capabilities.block_size_tokens
    return traits
