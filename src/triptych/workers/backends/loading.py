"""Starts the back end that the settings name, and imports no other."""

from triptych.settings import LanguageSettings, PrefillSettings
from triptych.workers.backends.embeddings import EmbeddingInbox
from triptych.workers.backends.interface import Backend
from triptych.workers.worker import Worker


async def load_backend(worker: Worker, settings: LanguageSettings) -> Backend:
    inbox = None
    if isinstance(settings, PrefillSettings):
        inbox = EmbeddingInbox(await worker.embedding_pool(settings), worker.redeemer)
    backend: Backend
    if settings.backend == "sglang":
        from triptych.workers.backends.sglang.backend import SglangBackend

        backend = SglangBackend(worker, settings, inbox)
    else:
        from triptych.workers.backends.hf import HfBackend

        backend = await HfBackend.load(worker, settings, inbox)
    worker.stages.append(backend)
    return backend
