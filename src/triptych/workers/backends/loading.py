"""Adds to a worker the back end that its settings name, and imports no other."""

import logging
import os

from triptych.settings import BACKEND_REASON, LanguageSettings, PrefillSettings
from triptych.workers.backends.embeddings import EmbeddingInbox
from triptych.workers.backends.interface import Backend
from triptych.workers.backends.registry import backend_spec
from triptych.workers.worker import Worker

logger = logging.getLogger(__name__)


async def load_backend(worker: Worker, settings: LanguageSettings) -> Backend:
    worker.checkpoint.vocabulary  # noqa: B018 (built now, or the first format would wait seconds)
    inbox = None
    if isinstance(settings, PrefillSettings):
        inbox = EmbeddingInbox(await worker.embedding_pool(settings), worker.redeemer)
    spec = backend_spec(settings)
    if reason := os.environ.get(BACKEND_REASON):
        logger.info("the back end is %s: %s", spec.title, reason)
    backend = await spec.load(worker, settings, inbox)
    worker.stages.append(backend)
    return backend
