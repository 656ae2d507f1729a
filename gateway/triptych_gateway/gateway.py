"""All that the gateway can do, apart from how it is asked."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import ExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

from triptych import v1 as pb
from triptych.errors import CacheMiss, ContextLengthExceeded, TriptychError, Unavailable
from triptych.media.sources import Attachment
from triptych.models.checkpoint import Checkpoint
from triptych.models.processor import default_chat_template
from triptych.multimodal.messages import only_item
from triptych.protocol.names import stage_name
from triptych.protocol.prompts import check_token_ids
from triptych.rpc.admission import Reservation
from triptych.rpc.tasks import BackgroundTasks
from triptych.settings import FrontSettings
from triptych.telemetry.requests import current_request
from triptych.telemetry.tracing import span
from triptych_gateway.callers.keys import CallerKeys
from triptych_gateway.callers.quotas import Quotas, TokenBucket
from triptych_gateway.catalog import ChosenModel, ModelCatalog
from triptych_gateway.fleet.fleet import Fleet
from triptych_gateway.fleet.link_speeds import measure_links
from triptych_gateway.fleet.needs import WorkerNeeds
from triptych_gateway.inputs.preparer import Preparer
from triptych_gateway.inputs.raw_text import RawTokenizer
from triptych_gateway.metrics import GatewayMetrics
from triptych_gateway.outputs.detokenizer import Detokenizer
from triptych_gateway.progress import ProgressBoard
from triptych_gateway.request.generation import GenerationRequest, PreparedRequest
from triptych_gateway.request.pipeline import Call, Pipeline
from triptych_gateway.request.queues import RequestQueues
from triptych_gateway.request.recovery.retries import Recovery
from triptych_gateway.request.stats import total_usage
from triptych_gateway.retrieval import Pooled, Retrieval
from triptych_gateway.routing.router import Router
from triptych_gateway.siblings import Siblings

ENDLESS_CONTEXT = 2**31 - 1


class Gateway:
    """The one object that every API calls, so that all give the same answers and errors."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: FrontSettings,
        fleet: Fleet,
        tasks: BackgroundTasks,
        siblings: Siblings | None = None,
    ) -> None:
        self._siblings = siblings
        self.fleet = fleet
        self.keys = CallerKeys(settings)
        self._quotas = Quotas(siblings)
        self.queues = RequestQueues(settings, fleet, siblings)
        self.active_requests = 0
        self.is_draining = False
        self.refuses_requests = False
        self.http_port = 0  # known once the HTTP server listens
        self.progress = ProgressBoard()
        self.metrics = GatewayMetrics()
        self.metrics.active.labels("gateway").set_function(lambda: self.active_requests)
        for stage in fleet.stages:
            healthy = self.metrics.workers.labels(stage_name(stage))
            healthy.set_function(partial(fleet.count_healthy, stage))
            backlog = self.metrics.backlog.labels(stage_name(stage))
            backlog.set_function(partial(fleet.backlog_seconds, stage))

        self._task = checkpoint.task
        self._vocabulary_size = checkpoint.vocabulary_size
        self._page_recipe = pb.PageRecipe(**checkpoint.family.page_recipe._asdict())
        self._preparer = Preparer(checkpoint, settings, fleet.context_tokens)
        self.detokenizer = Detokenizer(checkpoint)
        self.raw_tokenizer = RawTokenizer(checkpoint)
        self._router = Router(fleet, settings.recovery_seconds)
        own_template = default_chat_template(checkpoint.family.processor)
        templates = {self._preparer.chat_template, str(own_template)}
        self.models = ModelCatalog(settings, templates, fleet, self.keys)
        self.retrieval = Retrieval(checkpoint, settings.max_inputs, self._pool)
        self._pipeline = Pipeline(
            system_fingerprint=self._preparer.system_fingerprint,
            queues=self.queues,
            recovery=Recovery(self._router, settings),
            detokenizer=self.detokenizer,
            metrics=self.metrics,
            progress=self.progress,
            tasks=tasks,
            limits=settings,
        )

    async def warm_up(self) -> None:
        with self.queues.memory.reserve() as memory:
            await self._preparer.warm_up(memory)

    async def generate(self, *requests: GenerationRequest) -> AsyncGenerator[pb.GenerateResponse]:
        """Several prompts count as one request, and their answers are numbered on."""
        async with self._calling(requests) as call, aclosing(self._pipeline.run(call)) as responses:
            async for response in responses:
                yield response

    async def _pool(self, requests: list[GenerationRequest]) -> Pooled:
        async with self._calling(requests) as call, aclosing(self._pipeline.run(call)) as responses:
            ends = [response async for response in responses]
        [fingerprint, *others] = {each.system_fingerprint for each in ends}
        if others:  # two models' vectors cannot be compared
            raise Unavailable("the workers' weights changed during the request; send it again")
        values = [call.pooled[index] for index in range(len(requests))]
        return Pooled(values, total_usage(each.usage for each in ends), fingerprint)

    def cut_answers(self) -> None:
        for outbox in self._pipeline.outboxes:
            outbox.cut()

    async def prepare(self, request: GenerationRequest) -> PreparedRequest:
        """Checks a request in full, without calling a worker."""
        model = await self.models.choose(request.model)
        with self.queues.memory.reserve() as memory:
            prepared = await self._prepare(model, request, memory)
            await self._preparer.verify_images(prepared, memory)
            return prepared

    async def tokenize(self, request: GenerationRequest) -> Sequence[int]:
        """The tokens of a request's prompt, with its images expanded.

        It may be past the context, since clients count tokens to learn how much to trim.
        """
        await self.models.choose(request.model)
        with self.queues.memory.reserve() as memory:
            prepared = await self._preparer.prepare(request, ENDLESS_CONTEXT, memory)
            return prepared.prompt.token_ids

    async def embed(self, source: Attachment, options: pb.ProcessorOptions, model: str) -> bytes:
        """The embeddings of an image, a video or audio, as a file that can stand in for it."""
        record = current_request()
        async with self._under_way(model) as (chosen, bucket):
            with self.queues.memory.reserve() as memory:
                item = only_item(await self._preparer.load_images([source], options, memory))
                bucket.spend(rows := item.placeholders.rows)
                record.is_admitted, record.figures["prompt_tokens"] = True, rows
                needs = WorkerNeeds(encoder=True, adapter=chosen.adapter)
                encoder = await self._router.least_busy_encoder(needs, rows)
                with suppress(CacheMiss):  # it has let the adapter go, and is now sent it again
                    return await encoder.export(item, record.caller_name or "")
                return await encoder.export(item, record.caller_name or "")

    async def clear_caches(self) -> int:
        self.keys.check_admin()
        return await self.fleet.clear_caches()

    async def measure_links(self) -> list[pb.Link]:
        self.keys.check_admin()
        return await measure_links(self.fleet.replicas())

    async def count_pages(self, document: bytes) -> int:
        with self.queues.memory.reserve() as memory:
            memory.add(len(document))
            return await self._preparer.loader.count_pages(document)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        check_token_ids(token_ids, self._vocabulary_size)
        return await asyncio.to_thread(self.detokenizer.text_of, token_ids)

    def problem(self) -> str:
        """Why no new request should be sent here; empty if one may."""
        return "the gateway is draining" if self.is_draining else self.fleet.problem()

    async def status(self) -> pb.StatusResponse:
        workers = await self.fleet.statuses()
        if not self.keys.current().admin:
            workers = list(map(_without_load, workers))
        problem = self.problem()
        fingerprints = map(self._preparer.system_fingerprint, self.fleet.models())
        return pb.StatusResponse(
            model=self.models.default_name,
            models=await self.models.listing(),
            task=self._task,
            ready=not problem,
            problem=problem,
            workers=workers,
            http_port=self.http_port,
            system_fingerprints=sorted(set(fingerprints)),
            page_recipe=self._page_recipe,
        )

    async def metrics_text(self) -> bytes:
        await self.fleet.refresh()
        return self.metrics.exposition(await self._siblings.reports() if self._siblings else [])

    @asynccontextmanager
    async def _calling(self, requests: Sequence[GenerationRequest]) -> AsyncIterator[Call]:
        async with self._under_way(requests[0].model) as (model, bucket):
            named = [replace(each, model=model.name) for each in requests]
            yield Call(named, partial(self._prepare, model), bucket)

    @asynccontextmanager
    async def _under_way(self, model: str) -> AsyncIterator[tuple[ChosenModel, TokenBucket]]:
        """Admits a request that needs workers, and makes a drain wait for it."""
        if self.refuses_requests:
            raise Unavailable("the server is stopping, and takes no new requests")
        self.active_requests += 1
        try:
            with ExitStack() as held:
                yield await self._admit(model, held)
        finally:
            self.active_requests -= 1

    async def _admit(self, model: str, held: ExitStack) -> tuple[ChosenModel, TokenBucket]:
        try:
            record, chosen = current_request(), await self.models.choose(model)
            record.model = chosen.name
            quota = self._quotas.running(record.caller_name or "", self.keys.current())
            return chosen, held.enter_context(quota)
        except TriptychError:
            with span("refuse"):  # or its trace would show no failure
                raise

    async def _prepare(
        self, model: ChosenModel, request: GenerationRequest, memory: Reservation
    ) -> PreparedRequest:
        try:
            prepared = await self._preparer.prepare(request, self.fleet.context_tokens(), memory)
        except ContextLengthExceeded as error:
            if self.fleet.is_context_reduced():
                raise Unavailable(f"a worker that holds more tokens is away: {error}") from None
            raise
        prepared.prompt.caller = current_request().caller_name or ""
        if model.adapter:
            prepared.prompt.adapter.CopyFrom(model.adapter.message)
        return replace(prepared, adapter=model.adapter)


def _without_load(worker: pb.WorkerStatus) -> pb.WorkerStatus:
    """A worker's counts would show one caller what the others are doing."""
    info = pb.WorkerInfo(model=worker.info.model, capabilities=worker.info.capabilities)
    worker.info.CopyFrom(info)
    return worker
