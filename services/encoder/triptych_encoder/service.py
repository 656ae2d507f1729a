"""EncoderService."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import islice

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.media.pictures import load_picture, upright_size
from triptych.media.sources import blaming_image, check_image_count, image_bytes
from triptych.memory.pool import Pool
from triptych.models.family import Expansion
from triptych.models.halves import load_vision_half
from triptych.prompts import check_image_tokens
from triptych.ranges import total_count
from triptych.serving.server import Context
from triptych.serving.settings import EncoderSettings
from triptych.serving.worker import Worker
from triptych.telemetry.tracing import span
from triptych_encoder.batcher import Batcher
from triptych_encoder.tower import Picture, Tower

# One SmolVLM tile. A CPU gains nothing from more, and the first image would wait for the rest.
CPU_BATCH_TOKENS = 64


@dataclass(frozen=True)
class Measured:
    data: bytes
    low_detail: bool
    expansion: Expansion
    spans: list[pb.Range]


class EncoderService(pb.EncoderServiceServicer):
    def __init__(
        self, worker: Worker, settings: EncoderSettings, pool: Pool, batcher: Batcher
    ) -> None:
        self._worker = worker
        self._limits = settings
        self._pool = pool
        self._batcher = batcher

    async def Encode(self, request: pb.EncodeRequest, context: Context) -> pb.EncodeResponse:
        with self._worker.handling(request.request_id):
            images = await asyncio.to_thread(self._measure, request)
            count = sum(image.expansion.rows for image in images)
            check_image_tokens(count, self._pool.allocator.capacity)
            # All rows at once, so that two requests cannot each hold half of what they need. The
            # pixels come after, so that the pool also bounds how many are in memory.
            async with self._pool.allocator.reserve(count) as rows:
                with span("load images"):
                    pictures = await asyncio.to_thread(self._load, images, rows)
                await self._batcher.encode(pictures)
                return pb.EncodeResponse(
                    images=[
                        self._lease(image, picture.rows, request.holder_id)
                        for image, picture in zip(images, pictures, strict=True)
                    ]
                )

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

    def _measure(self, request: pb.EncodeRequest) -> list[Measured]:
        if not request.images:
            raise InvalidRequest("images is empty")
        check_image_count(len(request.images), self._limits)
        if request.layouts and len(request.layouts) != len(request.images):
            raise InvalidRequest("layouts must be empty or have one entry for each image")
        measured = []
        for index, image in enumerate(request.images):
            with blaming_image(index):
                data = image_bytes(image, self._limits)
                low_detail = image.detail == pb.IMAGE_DETAIL_LOW
                size = upright_size(data, self._limits)
                expansion = self._worker.checkpoint.family.expand(*size, low_detail)
                spans = _spans(request.layouts[index], expansion) if request.layouts else []
                measured.append(Measured(data, low_detail, expansion, spans))
        return measured

    def _load(self, images: list[Measured], rows: list[int]) -> list[Picture]:
        unassigned = iter(rows)
        pictures = []
        for index, image in enumerate(images):
            with blaming_image(index):
                pixels = load_picture(image.data, self._limits)
            own_rows = list(islice(unassigned, image.expansion.rows))
            pictures.append(Picture(pixels, image.low_detail, image.expansion.tiles, own_rows))
        return pictures

    def _lease(self, image: Measured, rows: list[int], holder_id: str) -> pb.EncodedImage:
        content = pb.EmbeddingContent(grid=image.expansion.grid)
        ticket = self._worker.leases.issue(self._pool, rows, content, holder_id)
        segment = pb.Segment(ticket=ticket, rows=pb.Range(count=len(rows)), spans=image.spans)
        return pb.EncodedImage(segments=[segment])


def _spans(layout: pb.ImageLayout, expansion: Expansion) -> list[pb.Range]:
    if total_count(layout.spans) != expansion.rows or layout.grid != expansion.grid:
        raise InvalidRequest(
            f"its {expansion.rows} rows or its grid do not fit its layout of "
            f"{total_count(layout.spans)} placeholders; was it prepared at another detail?"
        )
    return list(layout.spans)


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
