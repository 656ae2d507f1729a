"""Starts the back end that the settings name, and imports no other."""

from triptych.backends.embeddings import EmbeddingInbox
from triptych.backends.interface import Backend
from triptych.serving.settings import LanguageSettings, PrefillSettings
from triptych.serving.worker import Worker


async def load_backend(worker: Worker, settings: LanguageSettings) -> Backend:
    inbox = None
    if isinstance(settings, PrefillSettings):
        inbox = EmbeddingInbox(await worker.embedding_pool(settings), worker.redeemer)
    backend: Backend
    if settings.backend == "sglang":
        from triptych.backends.sglang.backend import SglangBackend

        backend = SglangBackend(worker, settings, inbox)
    else:
        from triptych.backends.hf import HfBackend

        backend = await HfBackend.load(worker, settings, inbox)
    worker.stages.append(backend)
    return backend
