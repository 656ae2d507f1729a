"""Makes a command's flags from a settings class, so that each setting is declared once."""

import inspect
import shlex
from collections.abc import Callable
from typing import Annotated, Any

import typer
from pydantic import ValidationError
from pydantic.fields import FieldInfo
from typer.core import TyperCommand

from triptych.settings import Settings

Command = Callable[..., None]


class PlainHelpCommand(TyperCommand):
    """A command whose help is a plain list.

    Typer's table has a column for each of name, type and text, and cuts names short to fit them.
    """

    def format_help(self, ctx: Any, formatter: Any) -> None:
        self.rich_markup_mode = None
        super().format_help(ctx, formatter)


def variable_name(setting: str) -> str:
    return f"TRIPTYCH_{setting.upper()}"


def as_text(value: object) -> str:
    """A setting's value as its environment variable holds it."""
    if isinstance(value, tuple):
        return shlex.join(value)
    return ",".join(value) if isinstance(value, list) else str(value)


def with_flags(kind: type[Settings]) -> Callable[[Command], Command]:
    """A decorator that gives a command one flag for each field of a settings class.

    The command's first parameter gets the settings. Any others are Typer's as usual.
    """

    def decorate(run: Command) -> Command:
        def command(**values: Any) -> None:
            given = {name: values.pop(name) for name in kind.model_fields}
            given = {name: value for name, value in given.items() if value is not None}
            try:
                settings = kind(**given)
            except ValidationError as error:
                first = error.errors()[0]
                flag = "--" + str(first["loc"][0]).replace("_", "-")
                raise typer.BadParameter(first["msg"], param_hint=flag) from None
            run(settings, **values)

        _, *own = inspect.signature(run).parameters.values()
        flags = [_flag(name, field) for name, field in kind.model_fields.items()]
        command.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        command.__name__, command.__doc__ = run.__name__, run.__doc__
        return command

    return decorate


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    kind: Any = field.annotation
    default = field.default
    variable = variable_name(name)
    if isinstance(default, list):
        kind = str
        default = as_text(default)
    elif isinstance(default, tuple):
        kind = list[str] | None
        default = None
        variable = ""  # the settings class reads it itself: Typer would split it inside quotes
    names = ["--" + name.replace("_", "-")] if name.startswith("no_") else []  # no --no-no-...
    option = typer.Option(
        *names, help=field.description, envvar=variable or None, show_envvar=False
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )
