"""Where a request asks for workers."""

from collections import Counter

from triptych import v1 as pb
from triptych_gateway.fleet.fleet import Fleet
from triptych_gateway.fleet.needs import WorkerNeeds
from triptych_gateway.fleet.replica import Replica
from triptych_gateway.fleet.worker_client import WorkerClient
from triptych_gateway.routing.affinity import CacheAffinity
from triptych_gateway.routing.broken_links import BrokenLinks
from triptych_gateway.routing.load import holding_images, shortlist
from triptych_gateway.routing.placement import Placement


class Router:
    """The routing state that all requests share: what is cached where, and which links are cut."""

    def __init__(self, fleet: Fleet, recovery_seconds: float) -> None:
        self.broken_links = BrokenLinks(recovery_seconds)
        self.fleet = fleet
        self._affinity = CacheAffinity()

    async def place(
        self, prompt: pb.Prompt, needs: WorkerNeeds, failures: Counter[Replica]
    ) -> Placement:
        """Waits for workers that can serve the request."""
        group = await self.fleet.wait_for_group(needs)
        return Placement(group, prompt, failures, self._affinity, self.broken_links)

    async def least_busy_encoder(self, needs: WorkerNeeds, image_tokens: int) -> WorkerClient:
        group = await self.fleet.wait_for_group(needs)
        encoders = holding_images(group.members(pb.STAGE_ENCODER), image_tokens)
        return WorkerClient.of(
            shortlist(encoders, failures=Counter())[0], needs.adapter_for(pb.STAGE_ENCODER)
        )
