"""Reads a choice of pages, such as "1,4-6", as a print dialog does."""

import re

from triptych.errors import InvalidRequest

PAGE_RANGE = re.compile(r"(\d{1,9})(-(\d{1,9})?)?", re.ASCII)
DASHES = str.maketrans("\N{EN DASH}\N{EM DASH}", "--")  # which word processors put in


def select_pages(choice: str, count: int, most: int) -> list[int]:
    """The chosen pages of a file that has `count`, numbered from 1. No choice means all."""
    pages: list[int] = []
    for piece in (choice.strip() or "1-").split(","):
        chosen = _read_range(piece, count)
        if len(pages) + len(chosen) > most:
            raise InvalidRequest(
                f"it has {count} pages, and at most {most} may be read (--max-pages); "
                "choose fewer with `pages`"
            )
        pages += chosen
    return pages


def _read_range(text: str, count: int) -> range:
    match = PAGE_RANGE.fullmatch(re.sub(r" ?- ?", "-", text.translate(DASHES).strip()))
    if not match:
        raise InvalidRequest(f'`pages` must be like "2-3", "5-" or "1,4-6", not {text[:40]!r}')
    first = int(match[1])
    last = int(match[3] or max(first, count)) if match[2] else first
    if not 1 <= first <= last:
        raise InvalidRequest(f"`pages` must count from 1 and upwards, unlike {match[0]!r}")
    if last > count:
        raise InvalidRequest(f"`pages` asks for page {last}, but the last is page {count}")
    return range(first, last + 1)
