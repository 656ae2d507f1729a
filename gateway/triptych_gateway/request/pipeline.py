"""One request, from messages to text. Both fronts are thin translations onto this."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial

from triptych import v1 as pb
from triptych.errors import TriptychError
from triptych.models.checkpoint import Checkpoint
from triptych.protocol.names import stage_name
from triptych.protocol.prompts import check_token_ids
from triptych.rpc.admission import QueueLimit, Reservation
from triptych.rpc.tasks import BackgroundTasks
from triptych.settings import FrontSettings
from triptych_gateway.fleet.fleet import Fleet
from triptych_gateway.fleet.replica import STAGES
from triptych_gateway.inputs.preparer import PreparedRequest, Preparer, Request
from triptych_gateway.metrics import GatewayMetrics
from triptych_gateway.outputs.answer import Answer
from triptych_gateway.outputs.detokenizer import Detokenizer
from triptych_gateway.outputs.outbox import Outbox, Send
from triptych_gateway.request.attempt import Attempt
from triptych_gateway.request.prefill import Stages, export
from triptych_gateway.request.recovery import Bans, Recovery
from triptych_gateway.request.stats import RequestStats
from triptych_gateway.routing.affinity import Affinity
from triptych_gateway.routing.broken_links import BrokenLinks
from triptych_gateway.routing.placement import Placement


class Pipeline:
    def __init__(
        self, checkpoint: Checkpoint, settings: FrontSettings, fleet: Fleet, tasks: BackgroundTasks
    ) -> None:
        self.fleet = fleet
        self.active_requests = 0
        self.memory = QueueLimit("bytes", "--max-queued-bytes", lambda: settings.max_queued_bytes)
        self.metrics = GatewayMetrics()
        self.metrics.active.labels("gateway").set_function(lambda: self.active_requests)
        for stage in STAGES:
            healthy = self.metrics.workers.labels(stage_name(stage))
            healthy.set_function(partial(fleet.count_healthy, stage))
        self._checkpoint = checkpoint
        self._settings = settings
        self._tasks = tasks
        self._preparer = Preparer(checkpoint, settings)
        self._spelling = Detokenizer(checkpoint)
        self._bans = Bans()
        self._cuts = BrokenLinks(settings.recovery_seconds)
        self._affinity = Affinity()
        # One queue for text and one for images, so that a flood of images turns no text away.
        self._queues = {
            with_images: QueueLimit("tokens", "--max-queued-tokens", self._queue_tokens)
            for with_images in (False, True)
        }
        self.model_names = self._preparer.model_names

    async def generate(self, request: pb.GenerateRequest) -> AsyncGenerator[pb.GenerateResponse]:
        self.active_requests += 1
        try:
            async with aclosing(Outbox().relay(partial(self._serve, request))) as responses:
                async for response in responses:
                    yield response
        finally:
            self.active_requests -= 1

    async def _serve(self, request: pb.GenerateRequest, send: Send) -> None:
        observer = RequestStats(self.metrics, secrets.token_hex(12), send)
        with observer.request(self.model_names[0]), self.memory.reserve() as memory:
            with observer.stage("prepare"):
                prepared = await self._preparer.prepare(request, self.fleet.context_tokens, memory)
            observer.see_prepared(prepared)
            answers = [
                Answer(index, sampling, list(request.stop), self._spelling, observer.send)
                for index, sampling in enumerate(prepared.samplings)
            ]
            with self._queues[bool(prepared.images)].reserve() as in_queue:
                in_queue.add(len(prepared.prompt.token_ids) * len(answers))
                await self._complete(prepared, answers, observer, in_queue)

    async def _complete(
        self,
        prepared: PreparedRequest,
        answers: list[Answer],
        observer: RequestStats,
        in_queue: Reservation,
    ) -> None:
        """Each attempt carries on from the tokens that the client already has."""
        recovery = Recovery(prepared, self._settings, self._bans, self._cuts)
        fingerprint, is_first = "", True

        def on_decoding() -> None:
            in_queue.release(len(prepared.prompt.token_ids))
            recovery.see_progress()

        while unfinished := [answer for answer in answers if not answer.finish_reason]:
            route = await self.fleet.route(bool(prepared.images), fingerprint)
            placement = Placement(prepared, route, recovery.failures, self._cuts, self._affinity)
            stages = Stages(observer.request_id, prepared, placement, self._affinity)
            try:
                await Attempt(stages, observer, self._tasks, on_decoding).run(unfinished, is_first)
            except TriptychError as error:
                if begun := any(answer.token_ids for answer in answers):
                    fingerprint = route.anchor.model.fingerprint
                await recovery.wait_or_raise(error, placement.sessions, begun)
                observer.see_retry()
                is_first = False
        for answer in answers:
            answer.end()

    async def prepare(self, request: Request) -> PreparedRequest:
        with self.memory.reserve() as memory:
            return await self._preparer.prepare(request, self.fleet.context_tokens, memory)

    async def embed(self, image: pb.Image) -> bytes:
        with self.memory.reserve() as memory:
            [loaded] = await self._preparer.load([image], memory)
            return await export(await self.fleet.route(with_encoder=True), loaded.image)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        check_token_ids(token_ids, self._checkpoint.vocabulary_size)
        return await asyncio.to_thread(self._spelling.text_of, token_ids)

    async def status(self) -> pb.StatusResponse:
        workers = await self.fleet.statuses()
        problem = self.fleet.problem()
        return pb.StatusResponse(
            model=self.model_names[0], ready=not problem, problem=problem, workers=workers
        )

    def _queue_tokens(self) -> int:
        return self._settings.max_queued_tokens * max(1, self.fleet.count_healthy(pb.STAGE_PREFILL))
