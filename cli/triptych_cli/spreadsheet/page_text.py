"""Looks for a value in a page's text, however a number or a date is spelt there."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from decimal import Decimal
from itertools import permutations

# How each month's name begins in English, French, German, Spanish, Italian, Portuguese and Dutch.
MONTHS = (
    "jan|ene|gen",
    "fe[bv]",
    "ma[er]|mrt|maa",
    "a[pvb]r",
    "ma[yig]|mei",
    "jun|juin|giu",
    "jul|juil|lug",
    "aug|aou|ago",
    "se[pt]",
    "o[cktu]t",
    "nov",
    "d[ei][cz]",
)
MONTH = re.compile("|".join(f"({each})" for each in MONTHS))
DATE_PIECE = re.compile(r"\d+|[^\W\d_]{3,}")
ORDERS = [each for each in permutations(range(3)) if each[0] != 1]  # a year is never in the middle
DIGITS = re.compile(r"\d+(?:[.,']\d+)*")
SPACED_DIGITS = re.compile(r"(?<![\d.,])\d{1,3}(?: \d{3})+(?:[.,]\d+)?(?!\d)")
AMOUNT = re.compile(r"\D{0,5}(\d[\d.,' ]*)\D{0,5}")  # with its currency or its unit


class PageText:
    """The text of the pages that one answer is about."""

    def __init__(self, text: str) -> None:
        text = _folded(text)
        self._letters = _letters(text)
        spellings = [*DIGITS.findall(text), *SPACED_DIGITS.findall(text)]
        self._numbers = {number for each in spellings for number in _numbers(each)}
        self._words = set(re.findall(r"\w+", text))
        pieces = DATE_PIECE.findall(text)
        self._dates = {day for at in range(len(pieces)) for day in _dates(pieces[at : at + 3])}

    def has(self, value: str | int | Decimal) -> bool:
        if not isinstance(value, str):
            return abs(value) in self._numbers  # pages have many ways to write a sign
        text = _folded(value).strip()
        if dates := set(_dates(DATE_PIECE.findall(text))):
            return not self._dates.isdisjoint(dates)
        if (amount := AMOUNT.fullmatch(text)) and (numbers := _numbers(amount[1].strip())):
            is_padded = re.fullmatch(r"0\d+", text)  # an identifier, whose zeros matter
            return text in self._words or not (is_padded or self._numbers.isdisjoint(numbers))
        return _letters(text) in self._letters


def _folded(text: str) -> str:
    """Without case and accents, and with one kind of space and of apostrophe."""
    text = unicodedata.normalize("NFKD", text.casefold().replace("\u2019", "'"))
    return "".join(each for each in text if not unicodedata.combining(each))


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text)


def _numbers(spelling: str) -> set[Decimal]:
    """Its value with a decimal point, and with a decimal comma, where each makes sense."""
    found = set()
    for point, groups in (".,", ",."):
        pattern = (
            rf"(\d+|\d{{1,3}}(?:[{groups}' ]\d{{2,3}})*[{groups}' ]\d{{3}})(?:[{point}](\d+))?"
        )
        if parts := re.fullmatch(pattern, spelling):
            found.add(Decimal(f"{_letters(parts[1])}.{parts[2] or 0}"))
    return found


def _dates(pieces: list[str]) -> Iterator[date]:
    """Each day that three pieces may mean."""
    for year, month, day in (map(pieces.__getitem__, each) for each in ORDERS if len(pieces) == 3):
        named = MONTH.match(month)
        if year.isdecimal() and len(year) in (2, 4):
            with suppress(ValueError, OverflowError):
                number = named.lastindex if named and named.lastindex else int(month)
                yield date(int(year) + 2000 * (len(year) == 2), number, int(day))
