"""The decode stage's gRPC service, and the worker that serves it alone."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing

from triptych import v1 as pb
from triptych.rpc.interceptor import Context
from triptych.settings import DecodeSettings, LanguageSettings
from triptych.telemetry.requests import current_request
from triptych.workers.backends.interface import Backend, GenerationJob
from triptych.workers.backends.loading import load_backend
from triptych.workers.worker import Worker
from triptych_decode.feeds import OpenFeeds


class DecodeService(pb.DecodeServiceServicer):
    """The gRPC service that checks a request, and streams its answer from a back end."""

    def __init__(self, worker: Worker, backend: Backend, settings: LanguageSettings) -> None:
        self._worker = worker
        self._backend = backend
        self._feeds = OpenFeeds(settings.stream_interval_seconds)

    async def Decode(
        self, request: pb.DecodeRequest, context: Context
    ) -> AsyncIterator[pb.DecodeResponse]:
        worker = self._worker
        context_tokens = self._backend.context_tokens
        prompt_tokens, work = len(request.prompt.token_ids), current_request().work
        with worker.handling(pb.STAGE_DECODE, request.request_id, prompt_tokens) as queued_tokens:
            job = await GenerationJob.read(
                request, worker.checkpoint, context_tokens, worker.settings
            )
            with closing(job), self._feeds.join(request) as fed:
                divert = fed.add if fed else None
                async with aclosing(self._backend.decode(job, request.handoff, divert)) as stream:
                    async for response in stream:
                        # What it found cached is shared with other answers, and takes no more.
                        queued_tokens.release(response.cached_tokens)
                        response.work_seconds = work.seconds
                        if fed:
                            response.fed_token_ids.extend(fed.token_ids)
                        yield response

    async def Feed(
        self, request: pb.FeedRequest, context: Context
    ) -> AsyncIterator[pb.FeedResponse]:
        with self._feeds.open(request.feed_id) as feed:
            yield pb.FeedResponse()
            while True:
                yield await feed.next_message()


@asynccontextmanager
async def serve(settings: DecodeSettings) -> AsyncIterator[Worker]:
    worker = Worker([pb.STAGE_DECODE], settings)
    worker.server.add(DecodeService(worker, await load_backend(worker, settings), settings))
    async with worker.serving():
        yield worker
