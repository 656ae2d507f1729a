"""Tells the user how a run is going, on standard error."""

import time
from collections import deque
from datetime import timedelta

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from triptych_cli.batch.items import BatchItem
from triptych_cli.batch.results import Outcome

LOG_SECONDS = 10  # between lines, where they cannot be redrawn
RATE_SECONDS = 60  # the rate is that of this time,
RATE_RESULTS = 30  # or of this many results if they took longer


class BatchProgress:
    """A run's counts. A terminal shows them in a bar, and a log gets a line now and then."""

    def __init__(self) -> None:
        self.total = 0
        self.answered = 0
        self.failed = 0
        self.cut = 0  # answers that the length limit or a loop ended
        self.retries = 0
        self.earlier = 0  # of the answered and the failed, those that an earlier run recorded
        self.unmatched = 0  # earlier answers whose file or line is not in the input
        self._began = self._logged = time.monotonic()
        self._history: deque[tuple[float, int]] = deque()
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._live = Live(console=self._console, transient=True, redirect_stdout=False)
        if self._console.is_interactive:
            self._live.start()

    @property
    def done(self) -> int:
        return self.answered + self.failed

    def tell(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)

    def count(self, item: BatchItem, outcome: Outcome) -> None:
        if outcome.error:
            self.failed += 1
            subject = f"{item.label}: "
            self.tell(subject + outcome.error["message"].removeprefix(subject))
        else:
            self.answered += 1
            self.cut += outcome.is_cut

    def count_earlier(self, item: BatchItem, outcome: Outcome) -> None:
        self.earlier += 1
        self.count(item, outcome)

    def show_step(self, text: str) -> None:
        self._show(Text(text), text)

    def show(self, in_flight: int) -> None:
        figures = [f"{self.done:,} of {self.total:,} done", f"{self.failed:,} failed"]
        if rate := self._rate():
            left = timedelta(seconds=round((self.total - self.done) / rate))
            figures += [_rate_text(rate), f"{left} left"]
        text = ", ".join([*figures, f"{in_flight} in flight"])
        row = Table.grid(padding=(0, 1))
        row.add_row(ProgressBar(self.total, self.done, width=16), text)
        self._show(row, text)

    def close(self) -> None:
        self._live.stop()

    def summary(self) -> str:
        seconds = time.monotonic() - self._began
        sentences = [f"{self.answered:,} answered and {self.failed:,} failed, of {self.total:,}."]
        if self.earlier:
            sentences.append(f"An earlier run did {self.earlier:,} of them.")
        if new := self.done - self.earlier:
            took = timedelta(seconds=round(seconds))
            sentences.append(f"This run took {took}, at {_rate_text(new / seconds)}.")
        if self.retries:
            sentences.append(f"Requests that were sent again: {self.retries:,}.")
        if self.cut:
            sentences.append(f"The length limit or a loop cut {self.cut:,} of the answers.")
        if self.unmatched:
            sentences.append(f"Answers kept for what is not in the input: {self.unmatched:,}.")
        return " ".join(sentences)

    def _show(self, drawing: Table | Text, text: str) -> None:
        if self._console.is_interactive:
            self._live.update(drawing)
        elif time.monotonic() - self._logged >= LOG_SECONDS:
            self._logged = time.monotonic()
            self.tell(text)

    def _rate(self) -> float:
        now, history = time.monotonic(), self._history
        if not history or history[-1][1] != self.done:
            history.append((now, self.done))
        while (
            len(history) > 1
            and now - history[1][0] > RATE_SECONDS
            and self.done - history[1][1] >= RATE_RESULTS
        ):
            history.popleft()
        then, done_then = history[0]
        return (self.done - done_then) / (now - then) if now > then else 0


def printable(text: str) -> str:
    """Escapes what a terminal would obey, such as a newline or a colour code in a file's name."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _rate_text(rate: float) -> str:
    return f"{rate:,.1f}/s" if rate >= 1 else f"{60 * rate:.1f}/min"
