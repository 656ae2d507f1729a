"""Triptych serves vision-language models as encoder, prefill and decode stages."""

from typing import TYPE_CHECKING, Any

from triptych.errors import TriptychError

if TYPE_CHECKING:
    from triptych.client import (
        LLM,
        Answer,
        AsyncClient,
        Client,
        PartlyFailed,
        Tls,
        document,
        message,
        tool,
        tool_result,
    )

__all__ = [
    "LLM",
    "Answer",
    "AsyncClient",
    "Client",
    "PartlyFailed",
    "Tls",
    "TriptychError",
    "document",
    "message",
    "tool",
    "tool_result",
]


def __getattr__(name: str) -> Any:
    # Loaded on demand, so that importing the engine does not import gRPC.
    if name in __all__:
        from triptych import client

        return getattr(client, name)
    raise AttributeError(f"module 'triptych' has no attribute {name!r}")
