"""One request, from messages to text. Both fronts are thin translations onto this."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from functools import partial

from triptych import v1 as pb
from triptych.errors import NotFound, Unavailable
from triptych.models.checkpoint import Checkpoint
from triptych.names import stage_name
from triptych.prompts import check_token_ids, read_sampling
from triptych.serving.settings import Limits
from triptych.serving.tasks import Tasks
from triptych.telemetry.tracing import span
from triptych_gateway.answer import Answer
from triptych_gateway.fleet import Fleet
from triptych_gateway.handoff import handoff_for
from triptych_gateway.holder import Holder
from triptych_gateway.metrics import GatewayMetrics
from triptych_gateway.observer import Observer
from triptych_gateway.prompt import PromptBuilder
from triptych_gateway.replica import STAGES
from triptych_gateway.stages import Prepared, Stages
from triptych_gateway.text import TextStream


class Pipeline:
    def __init__(self, checkpoint: Checkpoint, limits: Limits, fleet: Fleet, tasks: Tasks) -> None:
        self.model_name = checkpoint.name
        self.fleet = fleet
        self.active_requests = 0
        self.metrics = GatewayMetrics()
        self.metrics.active.labels("gateway").set_function(lambda: self.active_requests)
        for stage in STAGES:
            healthy = self.metrics.workers.labels(stage_name(stage))
            healthy.set_function(partial(fleet.count_healthy, stage))
        self._checkpoint = checkpoint
        self._tasks = tasks
        self._prompts = PromptBuilder(checkpoint, limits)
        self._tokenizer = checkpoint.family.processor.tokenizer.backend_tokenizer

    async def generate(self, request: pb.GenerateRequest) -> AsyncGenerator[pb.GenerateResponse]:
        request_id, observer = secrets.token_hex(12), Observer(self.metrics)
        self.active_requests += 1
        try:
            with observer.request(request_id, self.model_name):
                async with aclosing(self._generate(request, request_id, observer)) as responses:
                    async for response in responses:
                        observer.see_response(response)
                        yield response
        finally:
            self.active_requests -= 1

    async def _generate(
        self, request: pb.GenerateRequest, request_id: str, observer: Observer
    ) -> AsyncGenerator[pb.GenerateResponse]:
        answer = Answer(request_id, TextStream(self._tokenizer))
        with observer.stage("prepare"):
            prepared = await self.prepare(request)
        observer.see_prepared(prepared.prompt, prepared.sampling)
        stages = Stages(request_id, prepared, self.fleet.route(bool(prepared.images)))

        with Holder(self._tasks) as embeddings, Holder(self._tasks) as kv:
            images: Sequence[pb.EncodedImage] = []
            if prepared.images:
                with observer.stage("encode"):
                    images = await stages.encode(embeddings)

            async with aclosing(handoff_for(stages, kv)) as handoff:
                with observer.stage("prefill"):
                    token = await handoff.prefill(images)
                embeddings.release()
                yield answer.extend([token])

                if not answer.finish_reason:
                    with observer.stage("decode"):
                        async with aclosing(handoff.decode()) as rest:
                            async for tokens in rest:
                                if (response := answer.extend(tokens)).tokens:
                                    yield response

        yield answer.end(len(prepared.prompt.token_ids))

    async def prepare(self, request: pb.GenerateRequest | pb.PrepareRequest) -> Prepared:
        if request.model and request.model != self.model_name:
            raise NotFound(f"model {request.model[:200]!r} is not served, only {self.model_name!r}")
        with span("load images"):
            read = await asyncio.to_thread(self._prompts.read_images, request.messages)
        expansions = [expansion for _, expansion in read]
        with span("expand prompt"):
            prompt = await asyncio.to_thread(self._prompts.build, request.messages, expansions)
        sampling = read_sampling(
            request.sampling, self._checkpoint, len(prompt.token_ids), self._context_tokens()
        )
        return Prepared(prompt, [image for image, _ in read], pb.Sampling(**sampling.as_dict()))

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        check_token_ids(token_ids, self._checkpoint.vocabulary_size)
        return str(await asyncio.to_thread(self._tokenizer.decode, list(token_ids)))

    async def status(self) -> pb.StatusResponse:
        workers = await self.fleet.statuses()
        problem = self.fleet.problem()
        return pb.StatusResponse(
            model=self.model_name, ready=not problem, problem=problem, workers=workers
        )

    def _context_tokens(self) -> int:
        """The model's context, or less where the workers' pools hold less."""
        with suppress(Unavailable):  # preparing needs no workers
            return self.fleet.route(with_encoder=False).context_tokens
        return self._checkpoint.context_tokens
