"""Gathers a run's answers, judges each value, and writes the spreadsheet."""

import hashlib
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from triptych_cli.batch.items import BatchItem, BatchStopped
from triptych_cli.batch.plan import BatchPlan
from triptych_cli.batch.reports import Ask, RunReport
from triptych_cli.batch.results import Outcome
from triptych_cli.batch.sources.folder import FolderSource
from triptych_cli.spreadsheet.fields import Cell, FieldLayout, Value
from triptych_cli.spreadsheet.formats import MOST_CHARACTERS, WRITERS, Table
from triptych_cli.spreadsheet.page_text import PageText

LEAST_PAGE_CHARACTERS = 80  # a page with fewer is a scan, perhaps with a stamp on it
SPARE_TOKENS = 64  # for the sentence around a value
SECOND_ANSWERS = "second_answers"  # by column, kept beside an answer


class Row(NamedTuple):
    """One line of the spreadsheet."""

    file: str
    cells: dict[str, Cell]
    doubts: dict[str, str]  # by column, each with its reason
    failure: str = ""


def results_path(spreadsheet: Path) -> Path:
    """Where the answers are kept as JSONL, from which a run carries on."""
    return spreadsheet.with_name(f".{spreadsheet.name}.jsonl")


class Spreadsheet(RunReport):
    """It is written once every file has an outcome, and never over what a person has saved."""

    follows_up = True

    def __init__(
        self, path: Path, source: FolderSource, layout: FieldLayout, review_below: float
    ) -> None:
        super().__init__()
        self._path = path
        self._hashes = path.with_name(f".{path.name}.sha256")  # of what we last wrote there
        self._source = source
        self._layout = layout
        self._review_below = review_below
        self._outcomes: list[tuple[BatchItem, Outcome]] = []
        self._rows: list[Row] = []

    def begin(self, plan: BatchPlan) -> None:
        self._check_ours()

    async def follow_up(self, outcome: Outcome, ask: Ask) -> Outcome:
        """Asks for each field again, by itself. A wrong value seldom comes twice."""
        if "field_confidence" not in outcome.choice:
            raise BatchStopped("the gateway gives no confidence; upgrade it")
        plain = replace(self._source.question, schema=None, more={"reasoning_effort": "none"})
        answers = outcome.choice[SECOND_ANSWERS] = {}
        for name, cell in self._cells_of(outcome)[0].items():
            if cell.question and cell.is_checkable:
                tokens = SPARE_TOKENS + len(str(cell.value))
                reply = await ask(replace(plain, prompt=cell.question, max_tokens=tokens))
                if reply.is_transient:
                    return reply
                if not reply.error:
                    answers[name] = reply.choice["message"]["content"] or ""
        return outcome

    def add(self, item: BatchItem, outcome: Outcome, is_new: bool) -> None:
        self._outcomes.append((item, outcome))

    async def finish(self) -> None:
        for item, outcome in sorted(self._outcomes, key=lambda each: (each[0].name, each[0].page)):
            self._rows += await self._rows_of(item, outcome)
        unfinished = self._path.with_name(f".{self._path.name}.tmp")
        try:
            content = WRITERS[self._path.suffix.lower()](self._table())
            unfinished.write_bytes(content)
            # Both, so that a crash before the rename leaves a file that is known as ours.
            self._hashes.write_text(f"{self._check_ours()} {hashlib.sha256(content).hexdigest()}")
            unfinished.replace(self._path)
        except (OSError, ValueError) as error:
            raise BatchStopped(f"cannot write {self._path}: {error}") from None

    def summary(self) -> str:
        marked = sum(bool(row.doubts or row.failure) for row in self._rows)
        return f"Rows to review: {marked:,} of {len(self._rows):,}. "

    def _check_ours(self) -> str:
        """Returns the hash of the spreadsheet, if there is one."""
        if not self._path.exists():
            return ""
        try:
            found = hashlib.sha256(self._path.read_bytes()).hexdigest()
            if self._hashes.exists() and found in self._hashes.read_text().split():
                return found
        except OSError as error:
            raise BatchStopped(f"cannot replace {self._path}: {error.strerror}") from None
        raise BatchStopped(
            f"{self._path} is not as `triptych batch` left it, and may hold corrections. Rename "
            "it and run this again, which asks for no answer twice"
        )

    async def _rows_of(self, item: BatchItem, outcome: Outcome) -> list[Row]:
        if outcome.error:
            cause = outcome.error["message"].removeprefix(f"{item.label}: ")
            return [Row(item.label, {}, {}, f"failed: {cause}")]
        texts = await self._source.page_texts(item)
        has_text = texts and min(map(len, texts)) >= LEAST_PAGE_CHARACTERS
        page = PageText("\n".join(texts)) if has_text else None
        again = {name: PageText(each) for name, each in outcome.choice[SECOND_ANSWERS].items()}
        rows = []
        for cells in self._cells_of(outcome):
            doubts = {name: self._doubt(cells[name], page, again.get(name)) for name in cells}
            rows.append(Row(item.label, cells, {name: why for name, why in doubts.items() if why}))
        return rows

    def _cells_of(self, outcome: Outcome) -> list[dict[str, Cell]]:
        choice = outcome.choice
        return self._layout.rows(choice["message"]["content"], choice["field_confidence"])

    def _doubt(self, cell: Cell, page: PageText | None, second_answer: PageText | None) -> str:
        value = cell.value
        if isinstance(value, str) and len(value) > MOST_CHARACTERS:
            return "too long for a cell"
        if value is not None and cell.is_checkable:
            if page and not page.has(value):
                return "not on the page"
            if second_answer and not second_answer.has(value):
                return "read otherwise when asked again"
        return "low confidence" if cell.confidence < self._review_below else ""

    def _table(self) -> Table:
        found = (name for row in self._rows for name in row.cells)
        names = list(dict.fromkeys([*self._layout.names, *found]))
        columns = [each for name in names for each in (name, f"{name}.confidence")]
        table = Table([["file", *columns, "review"]], set())
        for number, row in enumerate(self._rows, 1):
            values: list[Value] = [row.file]
            for name in names:
                cell = row.cells.get(name)
                if name in row.doubts:
                    table.marked.add((number, len(values)))
                values += [cell.value, round(Decimal(cell.confidence), 3)] if cell else [None, None]
            reasons = "; ".join(f"{name}: {why}" for name, why in row.doubts.items())
            if review := row.failure or reasons:
                table.marked.add((number, len(values)))
            table.rows.append([*values, review or None])
        return table
