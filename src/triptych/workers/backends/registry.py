"""What differs between the back ends, so that no other code has to know their names.

The bare client imports this, so each method imports its heavy modules only when it is called.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from triptych.settings import EngineSettings, LanguageSettings, WorkerSettings
from triptych.workers.backends.sglang.arguments import parse_arguments

if TYPE_CHECKING:
    from triptych.models.checkpoint import Checkpoint
    from triptych.workers.backends.embeddings import EmbeddingInbox
    from triptych.workers.backends.interface import Backend
    from triptych.workers.worker import Worker


class BackendSpec(ABC):
    """The description of one back end: what it needs, what it refuses, and how to load it."""

    title: str  # its name in messages
    extra: str  # the pip extra that installs it
    shares_worker_with_encoder = True
    needs_own_python = False  # whether its extra needs an environment of its own
    needs_scipy_and_triton = False  # if not, a worker may skip their slow imports

    def check_settings(self, settings: EngineSettings) -> None:  # noqa: B027 (optional)
        """Raise `StartupError` for settings that it would refuse, before anything starts."""

    def check_checkpoint(  # noqa: B027 (optional)
        self, checkpoint: "Checkpoint", settings: EngineSettings
    ) -> None:
        """Raise `StartupError` for a model that it cannot serve. This needs no torch."""

    @abstractmethod
    async def load(
        self, worker: "Worker", settings: LanguageSettings, inbox: "EmbeddingInbox | None"
    ) -> "Backend":
        """Start the back end. Without an inbox for embeddings it can only decode."""


class HfSpec(BackendSpec):
    """The description of our own engine, which runs transformers' models."""

    title = "HF"
    extra = "hf"

    async def load(
        self, worker: "Worker", settings: LanguageSettings, inbox: "EmbeddingInbox | None"
    ) -> "Backend":
        from triptych.workers.backends.hf import HfBackend

        return await HfBackend.load(worker, settings, inbox)


class SglangSpec(BackendSpec):
    """The description of SGLang's engine."""

    title = "SGLang"
    extra = "sglang"
    shares_worker_with_encoder = False
    needs_own_python = True
    needs_scipy_and_triton = True

    def check_settings(self, settings: EngineSettings) -> None:
        parse_arguments(settings.sglang_arg)

    def check_checkpoint(self, checkpoint: "Checkpoint", settings: EngineSettings) -> None:
        from triptych.workers.backends.sglang.support import check_runs_on_sglang

        check_runs_on_sglang(checkpoint, settings.enable_lora)

    async def load(
        self, worker: "Worker", settings: LanguageSettings, inbox: "EmbeddingInbox | None"
    ) -> "Backend":
        from triptych.workers.backends.sglang.backend import SglangBackend

        backend = SglangBackend(worker, settings, inbox)
        await backend.warm_up()
        return backend


BACKENDS: dict[str, BackendSpec] = {"hf": HfSpec(), "sglang": SglangSpec()}


def backend_spec(settings: EngineSettings | WorkerSettings) -> BackendSpec:
    """The back end that --backend names. The launcher has settled `auto` wherever it is not HF."""
    return BACKENDS.get(getattr(settings, "backend", ""), BACKENDS["hf"])
