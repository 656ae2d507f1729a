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


def check_close(what: str, found: Tensor, expected: Tensor) -> None:
    """Raise `ArithmeticError` unless `found` is within the tolerance of `expected`.

    Each token is compared by itself, so that a wrong one cannot hide among right ones.
    """
    if found.shape != expected.shape:
        raise ArithmeticError(f"its {what} have the shape {found.shape}, not {expected.shape}")
    tolerance = TOLERANCES[expected.dtype]
    found, expected = found.float().flatten(1), expected.float().flatten(1)
    relative_errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    error = float(relative_errors.max())
    if not error <= tolerance:
        raise ArithmeticError(f"its {what} differ from the plain path's by {error:.2%}")
