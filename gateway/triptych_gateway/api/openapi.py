"""Describes the routes from the types that validate their bodies."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from triptych_gateway.api.json_body import JsonObject

REFERENCE = "#/components/schemas/{model}"
BODY_TYPES: dict[str, type[JsonObject]] = {}
KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
ERROR = {
    "description": "An error, in the shape of the route's API. `x-request-id` finds it in the log.",
    "content": {"application/json": {"schema": {"type": "object", "required": ["error"]}}},
}
STREAM: dict[int | str, Any] = {200: {"content": {"application/json": {}, "text/event-stream": {}}}}
FILE: dict[str, Any] = {"content": {"application/octet-stream": {}}}


def json_body(*kinds: type[JsonObject]) -> dict[str, Any]:
    """A route's `openapi_extra`. FastAPI would describe only a body that it had parsed itself."""
    BODY_TYPES.update({kind.__name__: kind for kind in kinds})
    first, *others = ({"$ref": REFERENCE.format(model=kind.__name__)} for kind in kinds)
    schema = {"anyOf": [first, *others]} if others else first
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


class _PlainUnions(GenerateJsonSchema):
    """Leaves discriminators out, since a `type` that has a default need not be sent."""

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        return {"anyOf": super().tagged_union_schema(schema)["oneOf"]}


def describe(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    _, schemas = models_json_schema(
        [(kind, "validation") for kind in BODY_TYPES.values()],
        ref_template=REFERENCE,
        schema_generator=_PlainUnions,
    )
    for operations in document["paths"].values():
        for operation in operations.values():
            operation["responses"].pop("422", None)  # FastAPI's own, which nothing here sends
            operation["responses"]["default"] = ERROR
    document["components"] = {"schemas": schemas["$defs"], "securitySchemes": KEYS}
    # Relative to this document, so that it holds under a proxy's path prefix.
    return document | {"servers": [{"url": "."}], "security": [*({name: []} for name in KEYS), {}]}
