"""Chooses the workers for one attempt at a request."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from triptych import v1 as pb
from triptych.multimodal.item import MediaItem
from triptych.protocol.ranges import total_count
from triptych.protocol.scopes import embedding_scope
from triptych_gateway.fleet.groups import WorkerGroup
from triptych_gateway.fleet.replica import Replica
from triptych_gateway.fleet.worker_client import WorkerClient
from triptych_gateway.routing.affinity import CacheAffinity, TilesByImage
from triptych_gateway.routing.broken_links import BrokenLinks
from triptych_gateway.routing.load import IsUnfit, holding_images, if_possible_without, shortlist


class Placement:
    """One attempt's choice of workers, within a group that can work together.

    Each is chosen only when its stage begins, so that the choice rests on the load at that time.
    `failures` counts how often each replica has already failed this request.
    """

    def __init__(
        self,
        group: WorkerGroup,
        prompt: pb.Prompt,
        failures: Counter[Replica],
        affinity: CacheAffinity,
        broken_links: BrokenLinks,
    ) -> None:
        self.group = group
        self.workers: set[WorkerClient] = set()  # all that have been chosen
        self._prompt = prompt
        self._image_tokens = sum(total_count(image.spans) for image in prompt.images)
        self._failures = failures
        self._affinity = affinity
        self._broken_links = broken_links

    def choose_prefill(self) -> WorkerClient:
        """A worker that also decodes is chosen as a decode worker, since answers weigh more."""
        last = self._choose(self.group.needs.language_stages[-1], self._is_isolated)
        combined = self.group.same_worker(last, pb.STAGE_PREFILL)
        prefill = combined or self._choose(pb.STAGE_PREFILL, self._is_isolated)
        # Marked now, or a burst of requests would all choose it before any had called.
        chosen = last if combined else prefill
        chosen.mark_chosen()
        return self._use(prefill)

    def choose_decode(self, prefill: WorkerClient | None = None) -> WorkerClient:
        """A decode worker that can take the KV from `prefill`, if there is one."""
        if prefill is None:
            return self._use(self._choose(pb.STAGE_DECODE, lambda replica: False))
        if combined := self.group.same_worker(prefill.replica, pb.STAGE_DECODE):
            return self._use(combined)
        return self._use(self._choose(pb.STAGE_DECODE, self._is_cut_off_from(prefill.replica)))

    def check_can_decode(self) -> None:
        """Raises `Unavailable` if the group's last decode worker has left since it was chosen."""
        self.group.members(pb.STAGE_DECODE)

    def choose_encoders(
        self, images: dict[int, MediaItem], prefill: WorkerClient
    ) -> dict[WorkerClient, TilesByImage]:
        if combined := self.group.same_worker(prefill.replica, pb.STAGE_ENCODER):
            encoders = [combined]
        else:
            encoders = self._shortlist(pb.STAGE_ENCODER, self._is_cut_off_from(prefill.replica))
        shares = self._affinity.for_images(encoders, images, embedding_scope(self._prompt))
        return {self._use(encoder): tiles for encoder, tiles in shares.items()}

    def remember_cached(self, worker: WorkerClient, answer: Sequence[int] = ()) -> None:
        """Notes that the worker has the prompt and this answer, for later requests like it."""
        self._affinity.remember(worker.replica, self._prompt, answer)

    def _use(self, replica: Replica) -> WorkerClient:
        worker = WorkerClient.of(replica, self.group.needs.adapter_for(replica.stage))
        self.workers.add(worker)
        return worker

    def _choose(self, stage: "pb.Stage.ValueType", is_unfit: IsUnfit) -> Replica:
        return self._affinity.for_prompt(self._shortlist(stage, is_unfit), self._prompt)

    def _shortlist(self, stage: "pb.Stage.ValueType", is_unfit: IsUnfit) -> list[Replica]:
        """When all are unfit, all are tried: a broken link may have healed."""
        members = holding_images(self.group.members(stage), self._image_tokens)
        best = shortlist(if_possible_without(members, is_unfit), self._failures)
        if adapter := self.group.needs.adapter_for(stage):
            digest = adapter.message.digest
            return if_possible_without(best, lambda each: digest not in each.session.adapters)
        return best

    def _is_cut_off_from(self, prefill: Replica) -> IsUnfit:
        return partial(self._broken_links.is_broken, prefill)

    def _is_isolated(self, replica: Replica) -> bool:
        """Whether it prefills, and is cut off from a whole stage that the request needs."""
        if not self._broken_links:
            return False
        prefill = self.group.same_worker(replica, pb.STAGE_PREFILL)
        if prefill is None:
            return False
        is_cut_off = self._is_cut_off_from(prefill)
        needed = set(self.group.needs.stages) - {pb.STAGE_PREFILL}
        return any(all(map(is_cut_off, self.group.members(stage))) for stage in needed)
