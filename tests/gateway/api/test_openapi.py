"""`/openapi.json`, and the small routes that tools look for."""

from importlib.metadata import version

import pytest
from fastapi.openapi.models import OpenAPI
from jsonschema import Draft202012Validator

from tests.support.documents import text_pdf
from tests.support.pictures import data_url, photo

URL = data_url(photo())
HI = [{"role": "user", "content": "Hi"}]
SEEN = [{"role": "user", "content": [{"type": "image_url", "image_url": URL}, "Hi"]}]


@pytest.fixture
async def document(stack):
    return (await stack.http.get("/openapi.json")).json()


async def test_it_is_valid_and_lists_the_documented_routes(document):
    OpenAPI.model_validate(document)
    assert document["paths"].keys() >= {"/v1/models", "/status", "/health", "/version", "/pages"}
    for schema in document["components"]["schemas"].values():
        Draft202012Validator.check_schema(schema)


@pytest.mark.parametrize(
    ("route", "good", "fault"),
    [
        ("/v1/chat/completions", {"messages": SEEN, "stop": ".", "max_tokens": 1}, {"n": "few"}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 1}, {"input": 1}),
        ("/v1/responses/input_tokens", {"input": HI, "tool_choice": "none"}, {"tools": [{}]}),
        ("/v1/messages", {"messages": HI, "system": "Hi", "max_tokens": 1}, {"messages": []}),
        ("/v1/messages/count_tokens", {"messages": HI}, {"thinking": {"type": "hard"}}),
        ("/tokenize", {"prompt": "Hi"}, {"prompt": []}),
        ("/detokenize", {"tokens": [1]}, {"tokens": [-1]}),
        ("/embed", {"image_url": URL}, {"image_url": {"url": URL, "detail": "some"}}),
    ],
)
async def test_it_takes_and_refuses_what_the_route_does(stack, document, route, good, fault):
    body = document["paths"][route]["post"]["requestBody"]["content"]["application/json"]
    validator = Draft202012Validator(body["schema"] | {"components": document["components"]})
    validator.validate(good)
    assert (await stack.http.post(route, json=good)).status_code == 200
    assert not validator.is_valid(good | fault)
    assert (await stack.http.post(route, json=good | fault)).status_code == 400


async def test_the_version_a_count_of_tokens_and_a_count_of_pages(stack, sdk):
    assert (await stack.http.get("/version")).json() == {"version": version("triptych")}
    asked = {"model": stack.model, "input": "Hi", "instructions": "Be brief."}
    counted = await sdk.responses.input_tokens.count(**asked)
    answered = await sdk.responses.create(**asked, max_output_tokens=1)
    assert counted.input_tokens == answered.usage.input_tokens
    pages = await stack.http.post("/pages", content=text_pdf(*"abc"))
    assert pages.json() == {"pages": 3}
    assert (await stack.http.post("/pages", content=b"Dear diary")).status_code == 400
