"""Clients for the gateway. They need neither torch nor Pillow.

with Client() as client:
    print(client.generate("What is this?", images=["cat.jpg"]).text)
"""

from triptych.client.clients import DEFAULT_ADDRESS, AsyncClient, Client
from triptych.client.conversation import Answer, document, message, tool, tool_result
from triptych.client.llm import LLM, PartlyFailed
from triptych.rpc.security import Tls

__all__ = [
    "DEFAULT_ADDRESS",
    "LLM",
    "Answer",
    "AsyncClient",
    "Client",
    "PartlyFailed",
    "Tls",
    "document",
    "message",
    "tool",
    "tool_result",
]
