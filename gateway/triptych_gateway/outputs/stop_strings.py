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
    """Holds back only what may be the beginning of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self.held = ""
        self._stops = [stop for stop in stops if stop]

    def push(self, piece: str, may_stop: bool = True) -> str:
        """The text that is now safe to send."""
        if not self._stops:
            return piece
        text, self.held = self.held + piece, ""
        # The one that ends first wins, so that the result does not depend on how text was split.
        matches = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches and may_stop:
            self.stopped = True
            return text[: min(matches)[1]]
        for start in range(len(text)):
            tail = text[start:]
            if any(len(stop) > len(tail) and stop.startswith(tail) for stop in self._stops):
                self.held = tail
                return text[:start]
        return text
