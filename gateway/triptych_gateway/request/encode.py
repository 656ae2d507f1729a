"""Gets one attempt's images encoded, on as many encoders as can share the work."""

from contextlib import ExitStack

from triptych import v1 as pb
from triptych.errors import Overloaded
from triptych.rpc.tasks import BackgroundTasks, all_of
from triptych_gateway.fleet.session import Session
from triptych_gateway.request.lease_keeper import LeaseKeeper
from triptych_gateway.request.prefill import Stages
from triptych_gateway.routing.affinity import Shares


class Embeddings(ExitStack):
    """Leaving it, or closing it sooner, releases the leases."""

    def __init__(self, stages: Stages, tasks: BackgroundTasks) -> None:
        super().__init__()
        self.images = [pb.EncodedImage() for _ in stages.prepared.images]
        self._stages = stages
        self._tasks = tasks
        self._pending: dict[Session, list[str]] = {}  # lease ids

    async def request(self, indices: list[int], prefill: Session, defer: bool) -> None:
        """Fills in those of `images`. If deferred, their rows may still be on their way."""
        shares = self._stages.placement.share_out(indices, prefill)
        try:
            await self._request(shares, defer)
        except Overloaded:
            if len(shares) == 1:
                raise
            # Holding room on one encoder while waiting for another's could deadlock them.
            self.close()
            least_busy = min(shares, key=lambda encoder: encoder.calls)
            await self._request({least_busy: {index: [] for index in indices}}, defer)

    async def wait(self) -> None:
        """Until every row is ready."""
        await all_of(self._stages.wait_for(*each) for each in self._pending.items() if each[1])

    def owners(self) -> list[Session]:
        return list(self._pending)

    async def _request(self, shares: Shares, defer: bool) -> None:
        holder = self.enter_context(LeaseKeeper(self._tasks))
        sessions = [self._stages.placement.use(encoder) for encoder in shares]
        replies = await all_of(
            self._stages.encode(each, shares[each.replica], holder, defer, len(shares) > 1)
            for each in sessions
        )
        for session, reply in zip(sessions, replies, strict=True):
            for index, part in zip(shares[session.replica], reply, strict=True):
                self.images[index].segments.extend(part.segments)
            tickets = [segment.ticket for part in reply for segment in part.segments]
            self._pending[session] = [each.lease_id for each in tickets if each.embedding.pending]
        for image in self.images:
            image.segments.sort(key=lambda segment: segment.spans[0].start)
