"""The encoder stage's gRPC service, and the worker that serves it alone."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from triptych import v1 as pb
from triptych.errors import InvalidRequest, Overloaded, TriptychError
from triptych.media.image.decoding import sample_image
from triptych.media.sources import naming_in_errors
from triptych.memory.pool import Pool
from triptych.models.digests import whole_fingerprint
from triptych.models.loading import load_encoder
from triptych.models.weights.lora import LoraAdapter
from triptych.multimodal.item import MediaFile, MediaItem, Units
from triptych.multimodal.loader import MediaLoader
from triptych.multimodal.messages import files_for_encoder
from triptych.multimodal.resolution import Resolution
from triptych.protocol.pieces import join_pieces
from triptych.protocol.ranges import total_count
from triptych.protocol.scopes import embedding_scope
from triptych.rpc.admission import QueueLimit
from triptych.rpc.interceptor import Context
from triptych.rpc.tasks import first_of
from triptych.runner.vision.export import export_file
from triptych.runner.vision.selection import speed_up_tower
from triptych.runner.vision.tower import VisionTower
from triptych.settings import EncoderSettings
from triptych.telemetry.requests import current_request
from triptych.telemetry.tracing import span
from triptych.workers.worker import Worker
from triptych_encoder.backlog import EncoderBacklog
from triptych_encoder.batcher import Batcher, Claim
from triptych_encoder.cache_lookup import CacheLookup
from triptych_encoder.segments import issue_segments
from triptych_encoder.store import EmbeddingStore

logger = logging.getLogger(__name__)

# One SmolVLM tile. A CPU gains nothing from more, and the first image would wait for the rest.
CPU_BATCH_TOKENS = 64


class EncoderService(pb.EncoderServiceServicer):
    """The gRPC service that turns images into embeddings, and returns tickets for them."""

    def __init__(
        self, worker: Worker, settings: EncoderSettings, pool: Pool, model: object
    ) -> None:
        family, device = worker.checkpoint.family, worker.device
        self._worker = worker
        self._pool = pool
        self._store = None
        if folder := settings.embedding_store:
            self._store = EmbeddingStore(
                folder,
                settings.embedding_store_bytes,
                whole_fingerprint(worker.model),
                sampled_fingerprint=worker.model.fingerprint,
            )
        save = self._store.write_soon if self._store else None
        self._tower = VisionTower(model, pool, save)
        self._queued_bytes = QueueLimit(
            "bytes", "--max-queued-bytes", lambda: settings.max_queued_bytes
        )
        self._loader = MediaLoader(family, settings, worker.model, self._store is not None)
        self._resolution = Resolution(family, settings)
        self._batch_rows = device.batch_tokens(CPU_BATCH_TOKENS)
        self._backlog = EncoderBacklog(pool.allocator)
        self._batcher = Batcher(
            self._tower, pool.allocator, device, self._batch_rows, self._backlog.clock
        )
        self._cache_lookup = CacheLookup(self._batcher, pool, self._store, self._backlog)
        worker.server.tasks.spawn(self._batcher.run())

    async def Encode(self, request: pb.EncodeRequest, context: Context) -> pb.EncodeResponse:
        return await self._encode(request, list(request.files))

    async def EncodeInPieces(
        self, pieces: AsyncIterator[pb.EncodeInPiecesRequest], context: Context
    ) -> pb.EncodeInPiecesResponse:
        request, files = await join_pieces(pieces, self._loader.context.settings.max_request_bytes)
        return pb.EncodeInPiecesResponse(images=(await self._encode(request, files)).images)

    async def _encode(self, request: pb.EncodeRequest, files: list[bytes]) -> pb.EncodeResponse:
        # In a task of its own, because a deferred encode outlives its call.
        reply: asyncio.Future[pb.EncodeResponse] = asyncio.Future()
        work = self._worker.server.tasks.spawn_isolated(self._encode_into(reply, request, files))
        try:
            return await reply
        except asyncio.CancelledError:
            if reply.cancelled():
                work.cancel()
            raise

    async def Export(self, request: pb.ExportRequest, context: Context) -> pb.ExportResponse:
        encode = pb.EncodeRequest(
            request_id=request.request_id,
            images=[request.image],
            adapter=request.adapter,
            caller=request.caller,
        )
        async with self._admitted(encode, list(request.files)) as ([units], [claims]):
            await _wait_until_encoded(claims)
            rows = [row for claim in claims for row in claim.rows]
            worker = self._worker
            file = await worker.device.run(export_file, self._pool, rows, units, worker.checkpoint)
        return pb.ExportResponse(safetensors=file)

    def describe(self) -> pb.WorkerInfo:
        return pb.WorkerInfo(
            backend=pb.BACKEND_HF,
            capabilities=pb.Capabilities(max_image_tokens=self._pool.allocator.capacity),
            load=pb.Load(
                tiles_encoded=self._tower.tiles_encoded,
                batches=self._batcher.batches,
                work=pb.Work(encoder_seconds=self._tower.seconds),
                store_hits=self._cache_lookup.store_hits,
            ),
        )

    def backlogs(self) -> list[pb.Backlog]:
        return [self._backlog.measure(self._batcher.unfinished_rows, self._batcher.rows_encoded)]

    def match_prefix(self, prompt: pb.Prompt) -> int:
        return 0

    async def clear_cache(self) -> None:
        await self._worker.device.run(self._tower.forget)
        self._pool.allocator.forget_all()
        if self._store:
            await asyncio.to_thread(self._store.clear)

    async def _encode_into(
        self,
        reply: asyncio.Future[pb.EncodeResponse],
        request: pb.EncodeRequest,
        files: list[bytes],
    ) -> None:
        """Encode a request's images, and set `reply`.

        A deferred request gets its reply first, and its claims are then held until the work is done
        or nobody wants it.
        """
        try:
            async with self._admitted(request, files) as (image_units, claims):
                every_claim = [claim for each in claims for claim in each]
                if not request.defer:
                    await _wait_until_encoded(every_claim)
                images = self._issue_tickets(request, image_units, claims)
                if not reply.done():
                    reply.set_result(pb.EncodeResponse(images=images))
                if request.defer:
                    await first_of(
                        [_wait_until_encoded(every_claim), self._wait_until_released(images)]
                    )
        except Exception as error:
            if not reply.done():  # or it reaches those who wait for the tickets
                reply.set_exception(error)

    @asynccontextmanager
    async def _admitted(
        self, request: pb.EncodeRequest, files: list[bytes]
    ) -> AsyncIterator[tuple[list[Units], list[list[Claim]]]]:
        """Admit a request and load its images.

        Yields each image's units, and the claims on them.
        """
        with (
            self._worker.handling(pb.STAGE_ENCODER, request.request_id) as in_queue,
            self._queued_bytes.reserve() as in_memory,
        ):
            changes_tower = request.adapter.encoder_digest
            adapter = self._worker.adapters.find(request.adapter) if changes_tower else None
            with current_request().work.running():
                images = await self._loader.load(
                    files_for_encoder(request, files, self._resolution), in_memory
                )
            image_units = _requested_units(request, images, adapter)
            in_queue.add_leaving_room(sum(units.rows for units in image_units))
            async with self._cache_lookup.claimed(
                image_units, in_memory, may_wait=not request.fail_if_full
            ) as claims:
                yield image_units, claims

    def _issue_tickets(
        self, request: pb.EncodeRequest, image_units: list[Units], claims: list[list[Claim]]
    ) -> list[pb.EncodedImage]:
        layouts = request.layouts or [pb.ImageLayout()] * len(image_units)
        images, work = [], current_request().work
        for units, image_claims, layout in zip(image_units, claims, layouts, strict=True):
            segments = issue_segments(
                self._worker.leases,
                self._pool,
                units,
                image_claims,
                layout,
                request.holder_id,
                self._batch_rows,
            )
            images.append(pb.EncodedImage(segments=segments, work_seconds=work.seconds))
        return images

    async def _wait_until_released(self, images: list[pb.EncodedImage]) -> None:
        """Wait until the leases of all these images have ended."""
        for segment in (segment for image in images for segment in image.segments):
            if lease := self._worker.leases.find(segment.ticket.lease_id):
                await asyncio.wait([lease.ended])


async def _wait_until_encoded(claims: list[Claim]) -> None:
    """Wait for the claimed units, and raise the first error among them."""
    jobs = [claim.job for claim in claims if claim.job]
    if not jobs:
        return
    with span("queue"):
        await jobs[0].started.wait()
    with span("run encoder", {"triptych.units": len(set(jobs))}):
        for job in jobs:
            if error := await asyncio.shield(job.outcome):
                raise TriptychError.with_code(error.code, str(error))


def _requested_units(
    request: pb.EncodeRequest, images: list[MediaItem], adapter: LoraAdapter | None
) -> list[Units]:
    if len(images) != len(request.images):
        raise InvalidRequest("a file has several pages; give one image for each, with its `page`")
    image_units = []
    for index, image in enumerate(images):
        with naming_in_errors(image.name):
            if request.layouts:
                _check_layout(request.layouts[index], image)
            tiles: Sequence[int] = request.tiles[index].indices if request.tiles else ()
            image_units.append(Units.select(image, tiles, embedding_scope(request), adapter))
    return image_units


def _check_layout(layout: pb.ImageLayout, image: MediaItem) -> None:
    placeholders = total_count(layout.spans)
    rows = image.placeholders.rows
    if placeholders != rows or layout.grid != image.placeholders.grid:
        raise InvalidRequest(
            f"its {rows} rows or its grid do not fit its layout of {placeholders} placeholders; "
            "was it prepared at another detail, or with other options?"
        )


async def add_encoder(worker: Worker, settings: EncoderSettings) -> None:
    """Load the vision tower, and add an EncoderService to the worker."""
    device = worker.device
    worker.checkpoint.family.images.expand(512, 512, low_detail=False)  # a bad processor fails now
    pool = await worker.embedding_pool(settings)
    model = await device.load(load_encoder, worker.checkpoint)
    trial = VisionTower(model, pool, save=None)  # apart, so that nothing is counted or kept
    await device.run(speed_up_tower, trial, worker.checkpoint.family.images, worker.fast_paths)
    await _warm_up(worker, settings, trial)
    service = EncoderService(worker, settings, pool, model)
    worker.server.add(service)
    worker.stages.append(service)


async def _warm_up(worker: Worker, settings: EncoderSettings, tower: VisionTower) -> None:
    """Takes one image all the way from its file."""
    family = worker.checkpoint.family
    file = MediaFile(sample_image(), 0, pb.IMAGE_DETAIL_LOW, Resolution(family, settings))
    queue = QueueLimit("bytes", "--max-queued-bytes", lambda: settings.max_queued_bytes)
    try:
        with queue.reserve() as memory:
            [item] = await MediaLoader(family, settings).load([file], memory)
        [(_, first), *_] = await item.processor.pixels(Units.select(item, [], b""), lambda _: None)
        await worker.device.run(tower.rehearse, first)
    except (InvalidRequest, Overloaded, ValueError) as error:  # the last is a tower's refusal
        logger.info("no warm-up, since its image was refused: %s", error)


@asynccontextmanager
async def serve(settings: EncoderSettings) -> AsyncIterator[Worker]:
    worker = Worker([pb.STAGE_ENCODER], settings)
    await add_encoder(worker, settings)
    async with worker.serving():
        yield worker
