"""One request, from messages to text. Both fronts are thin translations onto this."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from functools import partial

from triptych import v1 as pb
from triptych.errors import Unavailable
from triptych.models.checkpoint import Checkpoint
from triptych.names import stage_name
from triptych.prompts import check_token_ids
from triptych.serving.settings import FrontSettings
from triptych.serving.tasks import Tasks, merged
from triptych_gateway.answer import Answer
from triptych_gateway.fleet import Fleet
from triptych_gateway.handoff import handoff_for
from triptych_gateway.holder import Holder
from triptych_gateway.metrics import GatewayMetrics
from triptych_gateway.observer import Observer
from triptych_gateway.preparer import Prepared, Preparer, Request
from triptych_gateway.replica import STAGES
from triptych_gateway.stages import Stages, export
from triptych_gateway.text import Spelling

Responses = AsyncGenerator[pb.GenerateResponse]


class Pipeline:
    def __init__(
        self, checkpoint: Checkpoint, settings: FrontSettings, fleet: Fleet, tasks: Tasks
    ) -> None:
        self.fleet = fleet
        self.active_requests = 0
        self.metrics = GatewayMetrics()
        self.metrics.active.labels("gateway").set_function(lambda: self.active_requests)
        for stage in STAGES:
            healthy = self.metrics.workers.labels(stage_name(stage))
            healthy.set_function(partial(fleet.count_healthy, stage))
        self._checkpoint = checkpoint
        self._tasks = tasks
        self._preparer = Preparer(checkpoint, settings)
        self._spelling = Spelling(checkpoint)
        self.model_names = self._preparer.model_names

    async def generate(self, request: pb.GenerateRequest) -> Responses:
        observer = Observer(self.metrics, secrets.token_hex(12))
        self.active_requests += 1
        try:
            with observer.request(self.model_names[0]):
                async with aclosing(self._generate(request, observer)) as responses:
                    async for response in responses:
                        yield observer.stamp(response)
        finally:
            self.active_requests -= 1

    async def _generate(self, request: pb.GenerateRequest, observer: Observer) -> Responses:
        with observer.stage("prepare"):
            prepared = await self.prepare(request)
        observer.see_prepared(prepared)
        stages = Stages(observer.request_id, prepared, self.fleet.route(bool(prepared.images)))

        with Holder(self._tasks, users=len(prepared.samplings)) as embeddings:
            images: Sequence[pb.EncodedImage] = []
            if prepared.images:
                with observer.stage("encode"):
                    images = await stages.encode(embeddings)

            streams = [
                self._answer(
                    Answer(index, sampling, list(request.stop), self._spelling),
                    stages,
                    images,
                    embeddings.leave,
                    observer,
                )
                for index, sampling in enumerate(prepared.samplings)
            ]
            async with aclosing(streams[0] if len(streams) == 1 else merged(streams)) as responses:
                async for response in responses:
                    yield response

    async def _answer(
        self,
        answer: Answer,
        stages: Stages,
        images: Sequence[pb.EncodedImage],
        prefilled: Callable[[], None],
        observer: Observer,
    ) -> Responses:
        async with aclosing(handoff_for(stages, answer.sampling, self._tasks)) as handoff:
            with observer.stage("prefill"):
                token = await handoff.prefill(images)
            prefilled()
            yield answer.extend([token])

            if not answer.finish_reason:
                with observer.stage("decode"):
                    async with aclosing(handoff.decode()) as rest:
                        async for tokens in rest:
                            if (response := answer.extend(tokens)).tokens:
                                yield response
                            if answer.cut_short:
                                break
        yield answer.end()

    async def prepare(self, request: Request) -> Prepared:
        return await self._preparer.prepare(request, self._context_tokens())

    async def embed(self, image: pb.Image) -> bytes:
        [loaded] = await self._preparer.loader.load([image])
        return await export(self.fleet.route(with_encoder=True), loaded.image)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        check_token_ids(token_ids, self._checkpoint.vocabulary_size)
        return await asyncio.to_thread(self._spelling.text_of, token_ids)

    async def status(self) -> pb.StatusResponse:
        workers = await self.fleet.statuses()
        problem = self.fleet.problem()
        return pb.StatusResponse(
            model=self.model_names[0], ready=not problem, problem=problem, workers=workers
        )

    def _context_tokens(self) -> int:
        """The model's context, or less where the workers' pools hold less."""
        with suppress(Unavailable):  # preparing needs no workers
            return self.fleet.route(with_encoder=False).context_tokens
        return self._checkpoint.context_tokens
