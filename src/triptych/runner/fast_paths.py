"""A fast path is used only once it has matched the plain one. Otherwise the worker says why."""

import logging
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

TURNED_OFF = "--no-fast-paths is set"
# As fractions of the norm of one token's values. On SmolVLM, right results differ by under a fifth
# of these, and a mask that is off by one differs by over 1.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}
# Of a token's length. A few tokens grow so long that a layer adds less than their last bit.
LEAST_ADDED = 0.1


class FastPaths:
    """A worker's record of which fast paths are in use, and why the others are not."""

    def __init__(self, enabled: bool) -> None:
        self.problems: dict[str, str] = {}  # by name; empty for one that is in use
        self._enabled = enabled

    def attempt(self, name: str, build_and_check: Callable[[], Result]) -> Result | None:
        """Return what `build_and_check` makes, or note why it failed and return None."""
        if not self._enabled:
            self.problems[name] = TURNED_OFF
            return None
        try:
            result = build_and_check()
        except Exception as error:  # compilers, drivers and kernels raise every kind
            self.problems[name] = str(error)[:500] or repr(error)
            logger.warning("doing without the %s: %s", name, self.problems[name])
            return None
        self.problems[name] = ""
        return result


def check_close(
    what: str, found: Tensor, expected: Tensor, precision: torch.dtype | None = None
) -> None:
    """Raise `ArithmeticError` unless `found` is within the tolerance of `expected`.

    Each token is compared by itself, so that a wrong one cannot hide among right ones.
    """
    if found.shape != expected.shape:
        raise ArithmeticError(f"its {what} have the shape {found.shape}, not {expected.shape}")
    check_errors(what, relative_errors(found, expected), precision or expected.dtype)


def relative_errors(found: Tensor, expected: Tensor) -> Tensor:
    found, expected = found.float().flatten(1), expected.float().flatten(1)
    errors: Tensor = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return errors


def layer_errors(found: Tensor, expected: Tensor, inputs: Tensor) -> Tensor:
    """Each token's error against what a layer adds, since the residual would hide a wrong one."""
    error, added, whole = (
        each.float().norm(dim=-1).flatten()
        for each in (found - expected, expected - inputs, expected)
    )
    errors: Tensor = error / added.maximum(LEAST_ADDED * whole)
    return errors


def check_errors(what: str, errors: Tensor, dtype: torch.dtype, spared: float = 0) -> None:
    """`spared` is the share of them that may be over the tolerance. None may be NaN."""
    error = float(errors.quantile(1 - spared, interpolation="lower"))
    if not error <= TOLERANCES[dtype]:
        raise ArithmeticError(f"its {what} differ from the plain path's by {error:.2%}")
