"""Keeps an answer within its format, by llguidance."""

from collections.abc import Iterable

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from triptych.errors import InvalidRequest

LIMITS = LLParserLimits(verbose_errors=False)  # the long ones quote the answer


class Grammar:
    """A compiled output format, and how far one answer has come in it.

    It is rebuilt on each worker from the answer so far.
    """

    def __init__(self, vocabulary: LLTokenizer, source: str) -> None:
        self._matcher = LLMatcher(vocabulary, source, log_level=0, limits=LIMITS)
        self._unread: list[int] = []

    def consume(self, token_ids: Iterable[int]) -> None:
        """Note new tokens. `allowed` parses them later, so that the event loop never does."""
        self._unread += token_ids

    def allowed(self) -> bytes:
        """Return a byte for each token in the vocabulary: zero where it cannot come next."""
        self._matcher.consume_tokens(self._unread)
        self._unread = []
        allowed = self._matcher.compute_logit_bias()
        if self._matcher.is_error():  # its mask would then end the answer as if it were complete
            raise InvalidRequest(
                f"the format cannot be followed: {self._matcher.get_error()[:500]}"
            )
        return allowed
