"""A worker with several stages. It is put together here, since no service imports another."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from triptych import v1 as pb
from triptych.errors import StartupError
from triptych.settings import CombinedSettings
from triptych.workers.backends.loading import load_backend
from triptych.workers.backends.registry import backend_spec
from triptych.workers.worker import Worker
from triptych_decode.service import DecodeService
from triptych_prefill.service import PrefillService

ROLES = {"e": pb.STAGE_ENCODER, "p": pb.STAGE_PREFILL, "d": pb.STAGE_DECODE}


@asynccontextmanager
async def serve(settings: CombinedSettings) -> AsyncIterator[Worker]:
    worker = Worker([ROLES[letter] for letter in settings.stages], settings)
    if pb.STAGE_ENCODER in worker.roles:
        spec = backend_spec(settings)
        if not spec.shares_worker_with_encoder:
            raise StartupError(
                f"an encoder cannot share a worker with {spec.title}; use --stages pd"
            )
        from triptych_encoder.service import add_encoder  # SGLang's environment reads no images

        await add_encoder(worker, settings)
    backend = await load_backend(worker, settings)
    worker.server.add(PrefillService(worker, backend))
    if pb.STAGE_DECODE in worker.roles:
        worker.server.add(DecodeService(worker, backend, settings))
    async with worker.serving():
        yield worker
