"""The `signature` of a thinking block, which clients send back as they got it.

Ours proves nothing. It carries the reasoning that a request asked not to be shown, so that the
next turn still has it.
"""

import base64

from triptych.errors import InvalidRequest

PREFIX = "triptych:"


def signature_for(hidden_reasoning: str) -> str:
    return PREFIX + base64.b64encode(hidden_reasoning.encode()).decode()


def reasoning_in(signature: str) -> str:
    """Another server's signature holds nothing that we can read."""
    if not signature.startswith(PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(PREFIX), validate=True).decode()
    except ValueError:
        raise InvalidRequest("the `signature` of a thinking block has been changed") from None
