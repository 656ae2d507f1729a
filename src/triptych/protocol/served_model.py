"""What a message is checked against."""

from typing import Any, Protocol

from llguidance import LLTokenizer


class ServedModel(Protocol):
    """The facts of a `Checkpoint` that this package needs, since it lies below `models`."""

    vocabulary_size: int
    sampling_defaults: dict[str, Any]

    @property
    def eos_token_ids(self) -> frozenset[int]:
        """The tokens that end an answer."""

    @property
    def vocabulary(self) -> LLTokenizer:
        """The bytes of every token, as llguidance reads them."""
