"""Ends a stream of text at a stop string."""

from collections.abc import Sequence

from triptych.errors import InvalidRequest
from triptych.settings import Limits


def check_stop_strings(stops: Sequence[str], limits: Limits) -> None:
    if len(stops) > limits.max_stop_strings:
        raise InvalidRequest(
            f"{len(stops)} stop strings are over the limit of {limits.max_stop_strings} "
            "(--max-stop-strings)"
        )
    if any(len(stop) > limits.max_stop_characters for stop in stops):
        raise InvalidRequest(
            f"a stop string is over the limit of {limits.max_stop_characters} characters "
            "(--max-stop-characters)"
        )


class StopFilter:
    """A filter that cuts streamed text at its first stop string.

    It holds back only what may turn out to be the beginning of one.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self.found = ""  # the stop string that it stopped at
        self.held = ""
        self._stops = [stop for stop in stops if stop]

    def push(self, piece: str, may_stop: bool = True) -> str:
        """The text that is now safe to send."""
        if not self._stops:
            return piece
        text = self.held + piece
        self.held = ""
        if may_stop and (match := self._find_stop(text)):
            end, start = match
            self.stopped, self.found = True, text[start:end]
            return text[:start]
        for start in range(len(text)):
            tail = text[start:]
            if any(len(stop) > len(tail) and stop.startswith(tail) for stop in self._stops):
                self.held = tail
                return text[:start]
        return text

    def _find_stop(self, text: str) -> tuple[int, int] | None:
        """The end and start of the match that ends first, however the text was split."""
        matches = []
        for stop in self._stops:
            start = text.find(stop)
            if start >= 0:
                matches.append((start + len(stop), start))
        return min(matches, default=None)
