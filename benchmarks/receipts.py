"""How many of the wrong values `review` marks, and how many of the right ones.

    python -m benchmarks.receipts FOLDER OUTPUT.xlsx --gateway http://127.0.0.1:8000

FOLDER is laid out like SROIE's: img/NAME.jpg, and key/NAME.json with the known values. Every second
receipt is for choosing a threshold, and the others for judging it. It carries on as `batch` does.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import openpyxl

from triptych_cli.spreadsheet.page_text import PageText

SCHEMA = Path(__file__).parent.parent / "examples/receipt.schema.json"
PROMPT = "Give the company's name, the date and the total of this receipt, as JSON."
FIELDS = ("company", "date", "total")
THRESHOLDS = (0, 0.1, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5, 0.6, 0.8)


class Judged(NamedTuple):
    """One value of the spreadsheet."""

    field: str
    is_right: bool
    confidence: float
    is_marked: bool
    fails_a_check: bool = False  # it is marked whatever its confidence


def is_right(field: str, value: Any, known: str) -> bool:
    """Case, spaces and punctuation do not count, nor how a date or an amount is spelt."""
    if field == "company":
        return re.sub(r"\W", "", str(value)).lower() == re.sub(r"\W", "", known).lower()
    if field == "date":
        value = re.sub(r"\s*\d+:\d+.*", "", str(value))  # its time may follow
        return len(value) >= 6 and PageText(known).has(value)
    return bool(re.search(r"\d", value or "")) and PageText(known).has(value)


def judge(row: dict[str, Any], keys: Path) -> list[Judged]:
    known = json.loads((keys / row["file"]).with_suffix(".json").read_text())
    review = row["review"] or ""
    if review.startswith("failed"):
        return [Judged(field, False, 0, True, True) for field in FIELDS]
    return [
        Judged(
            field,
            is_right(field, row[field], known[field]),
            row[f"{field}.confidence"],
            f"{field}:" in review,
            f"{field}:" in review and f"{field}: low" not in review,
        )
        for field in FIELDS
    ]


def describe(values: list[Judged]) -> str:
    wrong, right = ([each.is_marked for each in values if each.is_right == it] for it in (0, 1))
    return ", and ".join(
        f"{sum(marks)} of {len(marks)} {name} ({sum(marks) / max(len(marks), 1):.0%})"
        for name, marks in (("wrong", wrong), ("right", right))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("output", type=Path)
    arguments, flags = parser.parse_known_args()
    files = [arguments.folder / "img", "-o", arguments.output, "--schema", SCHEMA]
    command = [sys.executable, "-m", "triptych_cli", "batch", *map(str, files)]
    subprocess.run([*command, "--prompt", PROMPT, "--max-tokens=120", *flags])
    header, *rows = openpyxl.load_workbook(arguments.output).active.values
    judged = [judge(dict(zip(header, row, strict=True)), arguments.folder / "key") for row in rows]
    tuning, held_out = ([each for row in judged[first::2] for each in row] for first in (0, 1))
    for threshold in THRESHOLDS:
        marked = [
            each._replace(is_marked=each.fails_a_check or each.confidence < threshold)
            for each in tuning
        ]
        print(f"The first half, below {threshold}: {describe(marked)}")
    print(f"The second half, as the command marked it: {describe(held_out)}")
    for field in FIELDS:
        print(f"  {field}: {describe([each for each in held_out if each.field == field])}")


if __name__ == "__main__":
    main()
