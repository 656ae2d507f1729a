"""Keeps a schema's numbers exact, although llguidance holds each one as a double."""

import decimal
import math
from decimal import Decimal
from typing import Any

from triptych.errors import InvalidRequest

Number = int | Decimal

# It loses no digit. An exponent that even `Decimal` cannot hold gives infinity or zero.
EXACT = decimal.Context(decimal.MAX_PREC, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX, traps=[])
# Each bound, with the side on which the allowed values lie.
BOUNDS = {
    "minimum": math.inf,
    "exclusiveMinimum": math.inf,
    "maximum": -math.inf,
    "exclusiveMaximum": -math.inf,
}
GAPS_FROM = 2**53  # from here on, doubles skip integers
RANGES_END = 2**63  # llguidance spells out a range with 64-bit integers


def check_exact(value: Any, keyword: str) -> None:
    """Refuse a keyword's value if llguidance would write any number in it as another number."""
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            check_exact(inner, keyword)
    elif isinstance(value, Number) and not _survives_as_double(value):
        raise InvalidRequest(
            f"the number {str(value)[:50]} in the JSON schema's `{keyword}` cannot be enforced, "
            "because it is too long for a 64-bit float. Write it as a string."
        )


def enforceable_bounds(schema: dict[str, Any]) -> dict[str, Number | float]:
    """The schema's bounds as llguidance can enforce them, which is never more widely.

    The exception is a bound beyond 64 bits, which is left to the check of the whole answer.
    """
    bounds: dict[str, Number | float] = {}
    for keyword, inwards in BOUNDS.items():
        if keyword not in schema:
            continue
        bound = schema[keyword]
        # llguidance makes an exclusive bound inclusive by adding 1, which a large double ignores.
        loses_one = keyword.startswith("exclusive") and not -GAPS_FROM < bound < GAPS_FROM
        is_too_far = bound < -(2**64) if inwards > 0 else bound > 2**64
        if is_too_far:
            continue
        if _survives_as_double(bound) and not loses_one and -RANGES_END < bound < RANGES_END:
            bounds[keyword] = bound
            continue
        clamped = max(bound, -RANGES_END) if inwards > 0 else min(bound, RANGES_END)
        # One step makes up for rounding to a double, and one for printing that double.
        moved = math.nextafter(math.nextafter(float(Decimal(clamped)), inwards), inwards)
        _check_leaves_values(schema, keyword, moved)
        bounds[keyword] = moved
    return bounds


def _check_leaves_values(schema: dict[str, Any], keyword: str, moved: float) -> None:
    inwards = BOUNDS[keyword]
    opposites = [schema[other] for other in BOUNDS if other in schema and BOUNDS[other] != inwards]
    has_crossed = any(moved > other if inwards > 0 else moved < other for other in opposites)
    if has_crossed or abs(moved) >= RANGES_END:
        raise InvalidRequest(
            f"the JSON schema's `{keyword}` of {str(schema[keyword])[:50]} cannot be enforced "
            "with 64-bit numbers"
        )


def _survives_as_double(number: Number) -> bool:
    double = float(Decimal(number))
    if not math.isfinite(double):
        return False
    # llguidance writes an integer with all of the double's digits, and others with the fewest.
    if isinstance(number, int):
        return double == number and abs(number) < RANGES_END
    return Decimal(repr(double)) == number
