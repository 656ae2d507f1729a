"""Writes each document's Markdown file, as soon as all of its pages have come."""

import html
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from triptych_cli.batch.items import BatchItem, BatchStopped
from triptych_cli.batch.plan import BatchPlan
from triptych_cli.batch.progress import printable
from triptych_cli.batch.reports import RunReport
from triptych_cli.batch.results import Outcome
from triptych_cli.convert.source import PageSource

FIRST_LINE = b"<!-- Written by triptych convert -->"  # a file without it is never replaced
CUT_BY = {"length": "it reached the length limit", "repetition": "the model fell into a loop"}


class MarkdownFiles(RunReport):
    """A page that is not whole is marked in its file, and is among the `faults` or has failed."""

    def __init__(self, source: PageSource, folder: Path, read: Callable[[str], str]) -> None:
        super().__init__()
        self._source = source
        self._folder = folder
        self._read = read
        self._pages: defaultdict[str, dict[int, str]] = defaultdict(dict)  # of unfinished files
        self._changed: set[str] = set()

    def begin(self, plan: BatchPlan) -> None:
        self._plan = plan
        for item in plan.pending():
            _check_ours(self._path(item))

    def add(self, item: BatchItem, outcome: Outcome, is_new: bool) -> None:
        pages, path = self._pages[item.name], self._path(item)
        pages[item.page or 1] = self._page(item, outcome)
        if is_new:
            self._changed.add(item.name)
        if len(pages) == self._plan.count_in_file(item.name):
            del self._pages[item.name]
            if item.name in self._changed or not path.exists():  # or edits would be lost
                numbered = sorted(pages.items())
                _write(path, "".join(f"\n\n<!-- page {at} -->\n\n{text}" for at, text in numbered))
            self._changed.discard(item.name)

    def _path(self, item: BatchItem) -> Path:
        return self._folder / self._source.markdown_name(item.name)

    def _page(self, item: BatchItem, outcome: Outcome) -> str:
        if outcome.error:
            return _warning(outcome.error["message"])
        answer = outcome.choice["message"]["content"] or ""
        fault = CUT_BY.get(outcome.choice["finish_reason"])
        try:
            text = self._read(answer)
        except Exception as error:  # docling-core raises many kinds
            text = html.escape(answer, quote=False)
            fault = fault or f"the model's markup cannot be read: {error}"
        if not fault:
            return text
        self.faults.append(f"{item.label}: {fault}")
        return f"{_warning(fault)}\n\n{text}"


def _warning(reason: str) -> str:
    return f"> [!WARNING]\n> Not fully converted: {html.escape(printable(reason), quote=False)}"


def _check_ours(path: Path) -> None:
    try:
        if path.exists():
            with path.open("rb") as file:
                if FIRST_LINE not in file.readline(100):
                    raise OSError(0, "`triptych convert` did not write it. Choose another --output")
    except OSError as error:
        raise BatchStopped(f"cannot replace {path}: {error.strerror}") from None


def _write(path: Path, pages: str) -> None:
    """By a rename, so that no reader sees half of it."""
    unfinished = path.with_name(".triptych.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_bytes(FIRST_LINE + pages.encode() + b"\n")
        unfinished.replace(path)
    except OSError as error:
        raise BatchStopped(f"cannot write {path}: {error.strerror}") from None
