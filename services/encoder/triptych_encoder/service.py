"""EncoderService."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import islice

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.media.loader import ImageLoader, Loaded
from triptych.media.pictures import load_picture
from triptych.media.sources import blaming_image
from triptych.memory.pool import Pool
from triptych.models.halves import load_vision_half
from triptych.prompts import check_image_tokens
from triptych.ranges import total_count
from triptych.serving.admission import Admission
from triptych.serving.server import Context
from triptych.serving.settings import EncoderSettings
from triptych.serving.tasks import all_of
from triptych.serving.worker import Worker
from triptych.telemetry.tracing import span
from triptych_encoder.batcher import Batcher
from triptych_encoder.export import export_file
from triptych_encoder.tower import Picture, Precomputed, Tower

# One SmolVLM tile. A CPU gains nothing from more, and the first image would wait for the rest.
CPU_BATCH_TOKENS = 64


class EncoderService(pb.EncoderServiceServicer):
    def __init__(
        self, worker: Worker, settings: EncoderSettings, pool: Pool, batcher: Batcher
    ) -> None:
        self._worker = worker
        self._limits = settings
        self._pool = pool
        self._batcher = batcher
        self._loader = ImageLoader(worker.checkpoint.family, settings, verify=False)
        self._memory = Admission("bytes", "--max-queued-bytes", lambda: settings.max_queued_bytes)

    async def Encode(self, request: pb.EncodeRequest, context: Context) -> pb.EncodeResponse:
        async with self._admitted(request.request_id, request.images) as images:
            spans = _spans(request.layouts, images)
            async with self._encoded(images) as rows:
                return pb.EncodeResponse(
                    images=[
                        self._lease(*each, request.holder_id)
                        for each in zip(images, rows, spans, strict=True)
                    ]
                )

    async def Export(self, request: pb.ExportRequest, context: Context) -> pb.ExportResponse:
        async with self._admitted(request.request_id, [request.image]) as [image]:
            async with self._encoded([image]) as [rows]:
                file = await self._worker.device.run(
                    export_file, self._pool, rows, image.expansion, self._worker.checkpoint
                )
            return pb.ExportResponse(safetensors=file)

    def describe(self) -> pb.WorkerInfo:
        return pb.WorkerInfo(
            backend=pb.BACKEND_HF,
            capabilities=pb.Capabilities(max_image_tokens=self._pool.allocator.capacity),
            load=pb.Load(
                waiting_requests=len(self._batcher.waiting) + self._pool.allocator.waiting,
                tiles_encoded=self._batcher.tiles_encoded,
                batches=self._batcher.batches,
            ),
        )

    @asynccontextmanager
    async def _admitted(
        self, request_id: str, images: Sequence[pb.Image]
    ) -> AsyncIterator[list[Loaded]]:
        with self._worker.handling(request_id) as in_queue, self._memory.place() as memory:
            if not images:
                raise InvalidRequest("images is empty")
            loaded = await self._loader.load(images, memory.take)
            in_queue.take(sum(image.expansion.rows for image in loaded))
            yield loaded

    @asynccontextmanager
    async def _encoded(self, images: list[Loaded]) -> AsyncIterator[list[list[int]]]:
        """Each image's rows in the pool, filled."""
        count = sum(image.expansion.rows for image in images)
        check_image_tokens(count, self._pool.allocator.capacity)
        # All rows at once, so that two requests cannot each hold half of what they need. The
        # pixels come after, so that the pool also bounds how many are in memory.
        async with self._pool.allocator.reserve(count) as rows:
            unassigned = iter(rows)
            shares = [list(islice(unassigned, image.expansion.rows)) for image in images]
            with span("load images"):
                work = await all_of(
                    self._loader.run(self._work, index, image, shares[index])
                    for index, image in enumerate(images)
                )
            await self._batcher.encode(work)
            yield shares

    def _work(self, index: int, image: Loaded, rows: list[int]) -> Picture | Precomputed:
        with blaming_image(index):
            if file := image.embeddings:
                if file.weights_digest not in (None, self._worker.model.weights_digest):
                    raise InvalidRequest("its embeddings were made with other weights")
                return Precomputed(file.rows, rows)
            pixels = load_picture(image.image.data, self._limits)
            return Picture(pixels, image.low_detail, image.expansion.tiles, rows)

    def _lease(
        self, image: Loaded, rows: list[int], spans: Sequence[pb.Range], holder_id: str
    ) -> pb.EncodedImage:
        content = pb.EmbeddingContent(grid=image.expansion.grid)
        ticket = self._worker.leases.issue(self._pool, rows, content, holder_id)
        segment = pb.Segment(ticket=ticket, rows=pb.Range(count=len(rows)), spans=spans)
        return pb.EncodedImage(segments=[segment])


def _spans(layouts: Sequence[pb.ImageLayout], images: list[Loaded]) -> list[Sequence[pb.Range]]:
    if not layouts:
        return [()] * len(images)
    if len(layouts) != len(images):
        raise InvalidRequest("layouts must be empty or have one entry for each image")
    for index, (layout, image) in enumerate(zip(layouts, images, strict=True)):
        placeholders, rows = total_count(layout.spans), image.expansion.rows
        if placeholders != rows or layout.grid != image.expansion.grid:
            raise InvalidRequest(
                f"image {index + 1}: its {rows} rows or its grid do not fit its layout of "
                f"{placeholders} placeholders; was it prepared at another detail?"
            )
    return [layout.spans for layout in layouts]


@asynccontextmanager
async def serve(settings: EncoderSettings) -> AsyncIterator[Worker]:
    worker = Worker(pb.STAGE_ENCODER, settings)
    device, family = worker.device, worker.checkpoint.family
    family.expand(512, 512, low_detail=False)  # loads the processor, so that a bad one fails now
    pool = await worker.register(device.embedding_pool(settings, family.embedding_shapes))
    model = await device.run(load_vision_half, worker.checkpoint, device.dtype, device.torch)
    batch_tokens = device.batch_tokens(on_cpu=CPU_BATCH_TOKENS)
    batcher = Batcher(Tower(model, family, pool), pool.allocator, device, batch_tokens)
    worker.server.tasks.spawn(batcher.run())
    service = EncoderService(worker, settings, pool, batcher)
    async with worker.serve(service, service.describe):
        yield worker
