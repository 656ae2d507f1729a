"""How a JSON body becomes a checked model."""

from collections.abc import Callable
from difflib import get_close_matches
from typing import Any, ClassVar, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetJsonSchemaHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError

from triptych.errors import InvalidRequest
from triptych.json_text import load_json
from triptych.settings import Limits

NAMES_TO_COMPARE = 100  # bounds the work that a body of nonsense can cause


class RefusedBody(InvalidRequest):
    """A body with a wrong field. If its `model` is wrong too, that is what matters more."""

    def __init__(self, message: str, body: Any) -> None:
        super().__init__(message)
        self.cause = message  # it names a field and what is wrong with it, and quotes no value
        given = body if isinstance(body, dict) else {}
        self.model = given["model"] if isinstance(given.get("model"), str) else None
        self.field_names = {name for name, value in given.items() if value is not None}


class JsonObject(BaseModel):
    """An object in a request's JSON body, with its fields checked.

    A field that it does not declare is ignored, unless ignoring it would change the answer.
    """

    model_config = ConfigDict(extra="ignore")
    unsupported: ClassVar[dict[str, list[Any]]] = {}  # each with its harmless values
    easily_mistyped: ClassVar[tuple[str, ...]] = ()
    wrappers: ClassVar[tuple[str, ...]] = ()  # objects whose fields belong one level up

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_matters(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, harmless in cls.unsupported.items():
            matters = given.get(name) is not None and given[name] not in harmless
            if matters and name not in cls.model_fields:
                raise _refusal(f"`{name}` is not supported")
        for name in cls.wrappers:
            if given.get(name):
                raise _refusal(f"`{name}` is not read; lift its fields out, to the top of the body")
        if cls.easily_mistyped:
            unknown = given.keys() - cls.model_fields.keys() - cls.unsupported.keys()
            for name in sorted(unknown)[:NAMES_TO_COMPARE]:
                typed = name[:50]
                meant = get_close_matches(typed.lower(), cls.easily_mistyped, n=1, cutoff=0.85)
                if meant:
                    raise _refusal(f"`{typed}` is not known; did you mean `{meant[0]}`?")
        return given

    @classmethod
    def read(cls, body: bytes, limits: Limits) -> Self:
        given = load_json(body, "the body", limits)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            place = ".".join(map(str, first["loc"]))[:200]
            reason = first["msg"][:300]
            raise RefusedBody(f"{place}: {reason}" if place else reason, given) from None


def only_types(*supported: str, default: str | None = None) -> BeforeValidator:
    """Refuses, by name, an object of any other `type`. One that has none is given `default`."""

    def check(given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kind = given.get("type") or default
        if kind is None:
            raise _refusal("`type` is missing")
        if kind not in supported:
            named = ascii(kind)[:50]
            raise _refusal(f"the type {named} is not supported here, only {', '.join(supported)}")
        return given | {"type": kind}

    return BeforeValidator(check)


class Shorthand(BeforeValidator):
    """Lets a bare string stand for what `expand` makes of it, and says so in the JSON schema."""

    def __init__(self, expand: Callable[[str], object]) -> None:
        super().__init__(lambda given: expand(given) if isinstance(given, str) else given)

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> Any:
        return {"anyOf": [{"type": "string"}, handler(schema)]}


def text_as_list(kind: str) -> Shorthand:
    """Lets a bare string stand for a list that holds one piece of text, of this `type`."""
    return Shorthand(lambda text: [{"type": kind, "text": text}])


def _refusal(reason: str) -> PydanticCustomError:
    """An error that pydantic passes on in our words, with the place where it arose."""
    return PydanticCustomError("refused", "{reason}", {"reason": reason})
