"""Chooses the workers for one attempt at a request."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from triptych import v1 as pb
from triptych_gateway.fleet.pairing import Route
from triptych_gateway.fleet.replica import Replica
from triptych_gateway.fleet.session import Session
from triptych_gateway.inputs.preparer import PreparedRequest
from triptych_gateway.routing.affinity import Affinity, Shares
from triptych_gateway.routing.broken_links import BrokenLinks


class Placement:
    def __init__(
        self,
        prepared: PreparedRequest,
        route: Route,
        failures: Counter[Replica],
        cuts: BrokenLinks,
        affinity: Affinity,
    ) -> None:
        self.route = route
        self.sessions: set[Session] = set()  # every one that was used
        self._prepared = prepared
        self._failures = failures
        self._cuts = cuts
        self._affinity = affinity

    def choose_prefill(self) -> Session:
        """Where a worker does both, its answers weigh more than its prompts."""
        decode = self._choose(pb.STAGE_DECODE, self._is_isolated)
        beside = self.route.beside(decode, pb.STAGE_PREFILL)
        prefill = beside or self._choose(pb.STAGE_PREFILL, self._is_isolated)
        # Now, or a burst of requests would all choose it before any had called.
        (decode if beside else prefill).turns += 1
        return self.use(prefill)

    def choose_decode(self, prefill: Session | None) -> Session:
        if not prefill:
            return self.use(self._choose(pb.STAGE_DECODE, lambda decode: False))
        beside = self.route.beside(prefill.replica, pb.STAGE_DECODE)
        return self.use(beside or self._choose(pb.STAGE_DECODE, self._is_cut_from(prefill.replica)))

    def share_out(self, indices: list[int], prefill: Session) -> Shares:
        if beside := self.route.beside(prefill.replica, pb.STAGE_ENCODER):
            encoders = [beside]
        else:
            is_cut_off = self._is_cut_from(prefill.replica)
            encoders = self.route.best(pb.STAGE_ENCODER, self._failures, is_cut_off)
        images = {at: self._prepared.images[at] for at in indices}
        return self._affinity.for_images(encoders, images)

    def use(self, replica: Replica) -> Session:
        self.sessions.add(replica.session)
        return replica.session

    def _choose(
        self, stage: "pb.Stage.ValueType", is_cut_off: Callable[[Replica], bool]
    ) -> Replica:
        replicas = self.route.best(stage, self._failures, is_cut_off)
        return self._affinity.for_prompt(replicas, self._prepared.prompt)

    def _is_cut_from(self, prefill: Replica) -> Callable[[Replica], bool]:
        return partial(self._cuts.separate, prefill)

    def _is_isolated(self, worker: Replica) -> bool:
        """It prefills, and is cut off from a whole stage that the request needs."""
        if not (self._cuts and (prefill := self.route.beside(worker, pb.STAGE_PREFILL))):
            return False
        needed = [pb.STAGE_DECODE, pb.STAGE_ENCODER] if self._prepared.images else [pb.STAGE_DECODE]
        return any(
            all(map(self._is_cut_from(prefill), self.route.candidates(stage))) for stage in needed
        )
