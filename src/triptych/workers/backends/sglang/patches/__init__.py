"""The changes that we make to SGLang."""

from collections.abc import Callable
from functools import wraps
from inspect import unwrap
from typing import Any


def require(kind: type, *names: str) -> None:
    """Raise, as the engine starts, if a patch relies on attributes that SGLang no longer has.

    Otherwise that would show only in the rare event that the patch is for.
    """
    set_by_init = {name for each in kind.__mro__ for name in _names_in_init(each)}
    if missing := [name for name in names if not hasattr(kind, name) and name not in set_by_init]:
        raise AttributeError(f"SGLang's {kind.__name__} has no {', '.join(missing)}")


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function with `wrapper`, which is given the original as its first argument."""
    original = getattr(owner, name)

    @wraps(original)
    def patched(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    setattr(owner, name, patched)


def _names_in_init(kind: type) -> tuple[str, ...]:
    code = getattr(unwrap(kind.__init__), "__code__", None)  # type: ignore[misc]
    return code.co_names if code else ()
