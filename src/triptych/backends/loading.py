"""Starts the back end that the settings name, and imports no other."""

from triptych.backends.embeddings import EmbeddingInbox
from triptych.backends.interface import Backend
from triptych.serving.settings import LanguageSettings
from triptych.serving.worker import Worker


async def load_backend(
    worker: Worker, settings: LanguageSettings, inbox: EmbeddingInbox | None = None
) -> Backend:
    if settings.backend == "sglang":
        from triptych.backends.sglang.backend import SglangBackend

        return SglangBackend(worker, settings, inbox)
    from triptych.backends.hf import HfBackend

    return await HfBackend.load(worker, settings, inbox)
