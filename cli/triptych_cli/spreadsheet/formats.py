"""Writes rows as CSV or XLSX, so that Excel and LibreOffice show each value as it is."""

import csv
import io
import re
from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple

import xlsxwriter

from triptych_cli.spreadsheet.fields import Value

EXACT_DIGITS = 15  # that a spreadsheet's number keeps
MOST_CHARACTERS = 32767  # in a cell
MOST_ROWS, MOST_COLUMNS = 2**20, 2**14
LITERAL_CHARACTERS = 120  # a formula's string holds 255 in UTF-16
KEPT_AS_TYPED = re.compile(r"-?(0|[1-9][0-9]{0,10})(\.[0-9]{1,4})?|[0-9]{4}-[0-9]{2}-[0-9]{2}")
# A formula, a truth value, or anything made like a number, a date or a time.
MISREAD = re.compile(
    r"[=+\-@'\s].*|true|false|(?=.*\d)"
    r"(?:[\W\d]|(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*+|[ap]m|[et])*+",
    re.IGNORECASE | re.DOTALL,
)


class Table(NamedTuple):
    """A header and rows, with the row and column of each cell that is to be reviewed."""

    rows: list[list[Value]]
    marked: set[tuple[int, int]]


def as_csv(table: Table) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(_csv_field, row) for row in table.rows)
    return text.getvalue().encode("utf-8-sig", "replace")  # Excel knows UTF-8 only by its mark


def as_xlsx(table: Table) -> bytes:
    if len(table.rows) > MOST_ROWS or len(table.rows[0]) > MOST_COLUMNS:
        raise ValueError("a sheet cannot hold so many rows or columns; write a .csv")
    file = io.BytesIO()
    with xlsxwriter.Workbook(file) as book:
        sheet = book.add_worksheet()
        bold, doubtful = book.add_format({"bold": True}), book.add_format({"bg_color": "#FFE699"})
        for row, values in enumerate(table.rows):
            for column, value in enumerate(values):
                style = doubtful if (row, column) in table.marked else None if row else bold
                if isinstance(value := _exact(value), str):
                    sheet.write_string(row, column, value.encode(errors="replace").decode(), style)
                else:
                    sheet.write(row, column, value, style)
        sheet.freeze_panes(1, 1)
        sheet.autofilter(0, 0, len(table.rows) - 1, len(table.rows[0]) - 1)
        sheet.autofit(400)
    return file.getvalue()


WRITERS: dict[str, Callable[[Table], bytes]] = {".csv": as_csv, ".xlsx": as_xlsx}


def _exact(value: Value) -> Value:
    """A number that would be rounded becomes text."""
    if isinstance(value, int | Decimal):
        number = Decimal(value)
        if len(number.as_tuple().digits) > EXACT_DIGITS or abs(number.adjusted()) > 300:
            return str(value)
    return value


def _csv_field(value: Value) -> Value:
    """CSV has no types, so text that would be misread goes as a formula that gives that text."""
    text = _exact(value)
    if not isinstance(text, str) or KEPT_AS_TYPED.fullmatch(text) or not MISREAD.fullmatch(text):
        return text
    pieces = re.findall(rf"[\r\n]|[^\r\n]{{1,{LITERAL_CHARACTERS}}}", text)
    return "=" + "&".join(
        f"CHAR({ord(each)})" if each in "\r\n" else '"{}"'.format(each.replace('"', '""'))
        for each in pieces
    )
