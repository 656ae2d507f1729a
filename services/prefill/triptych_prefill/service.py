"""The prefill stage's gRPC service, and the worker that serves it alone."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from triptych import v1 as pb
from triptych.errors import InvalidRequest, TriptychError
from triptych.media.sources import naming_in_errors
from triptych.protocol.ranges import positions_of, total_count
from triptych.rpc.interceptor import Context
from triptych.settings import PrefillSettings
from triptych.workers.backends.interface import Backend, GenerationJob, token_message
from triptych.workers.backends.loading import load_backend
from triptych.workers.worker import Worker


class PrefillService(pb.PrefillServiceServicer):
    """The gRPC service that checks a prompt and its embeddings, and has a back end read them."""

    def __init__(self, worker: Worker, backend: Backend) -> None:
        self._worker = worker
        self._backend = backend

    async def Prefill(self, request: pb.PrefillRequest, context: Context) -> pb.PrefillResponse:
        worker = self._worker
        context_tokens = self._backend.context_tokens
        with worker.handling(pb.STAGE_PREFILL, request.request_id, len(request.prompt.token_ids)):
            job = await GenerationJob.read(
                request, worker.checkpoint, context_tokens, worker.settings
            )
            rendezvous = request.rendezvous if request.HasField("rendezvous") else None
            with closing(job):
                response = await self._backend.prefill(
                    job, _checked_segments(request), rendezvous, request.holder_id
                )
            response.prompt_tokens.extend(map(token_message, job.prompt_tokens))
            return response

    async def Pool(self, request: pb.PoolRequest, context: Context) -> pb.PoolResponse:
        worker, prompt = self._worker, request.prompt
        with worker.handling(pb.STAGE_PREFILL, request.request_id, len(prompt.token_ids)):
            job = await asyncio.to_thread(
                GenerationJob.for_pooling, prompt, worker.checkpoint, self._backend.context_tokens
            )
            response = await self._backend.pool(job, _checked_segments(request))
        if not math.isfinite(sum(response.values)):
            raise TriptychError("the model's outputs are not finite; try a wider --dtype")
        return response


def _checked_segments(request: pb.PrefillRequest | pb.PoolRequest) -> list[pb.Segment]:
    """Every image's segments, once they are known to fill its placeholders."""
    layouts = request.prompt.images
    if len(request.images) != len(layouts):
        raise InvalidRequest(
            f"the prompt has {len(layouts)} images, but embeddings came for {len(request.images)}"
        )
    for index, (image, layout) in enumerate(zip(request.images, layouts, strict=True)):
        if image.segments:  # one without must turn out to be cached
            with naming_in_errors(f"image {index + 1}"):
                _check_image(image, layout, request.prompt.adapter)
    return [segment for image in request.images for segment in image.segments]


def _check_image(image: pb.EncodedImage, layout: pb.ImageLayout, adapter: pb.Adapter) -> None:
    spans = [span for segment in image.segments for span in segment.spans]
    same_count = total_count(spans) == total_count(layout.spans)
    if not same_count or positions_of(spans) != positions_of(layout.spans):
        raise InvalidRequest(
            "its segments' spans differ from the prompt's; give Encode the layouts"
        )
    next_embedding_row = 0
    for segment in image.segments:
        content = segment.ticket.embedding
        if not segment.ticket.HasField("embedding"):
            raise InvalidRequest("a segment has no ticket for embeddings")
        if not segment.rows.count or segment.rows.count != total_count(segment.spans):
            raise InvalidRequest("a segment must have one row for each position in its spans")
        if content.grid != layout.grid:
            raise InvalidRequest("it was encoded at another grid than the prompt's")
        if content.encoder_digest != adapter.encoder_digest:
            raise InvalidRequest("it was encoded with another adapter; give Encode the prompt's")
        # Blocks are cached under the key, so a caller's word is not enough.
        if layout.key and content.image_key != layout.key:
            raise InvalidRequest("a ticket is for another image than the prompt's key names")
        if layout.key and content.first_row + segment.rows.start != next_embedding_row:
            raise InvalidRequest("its segments' rows must name the image's own, in order")
        next_embedding_row += segment.rows.count


@asynccontextmanager
async def serve(settings: PrefillSettings) -> AsyncIterator[Worker]:
    worker = Worker([pb.STAGE_PREFILL], settings)
    worker.server.add(PrefillService(worker, await load_backend(worker, settings)))
    async with worker.serving():
        yield worker
