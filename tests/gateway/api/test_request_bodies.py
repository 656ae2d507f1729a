"""Whatever a body holds, it is read as a request or refused with a reason."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.json_text import load_json
from triptych.settings import Limits
from triptych_gateway.api.openai.chat_request import ChatRequest, read_chat_request

LIMITS = Limits()
WORDS = st.sampled_from(
    ["type", "text", "image_url", "url", "role", "user", "content", "json_schema", "schema", "json"]
)
TEXT = st.text(st.characters() | st.sampled_from('\ud83d"\\[{,'), max_size=6)
SCALARS = st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats() | WORDS | TEXT
JSON = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS | TEXT, inner, max_size=3),
    max_leaves=5,
)
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
seeded = settings(deadline=None, derandomize=True, max_examples=100)


def assert_read_or_refused(body):
    try:
        _, request = read_chat_request(body, LIMITS)
    except InvalidRequest as error:
        reason = str(error)
    else:
        assert all(isinstance(each, pb.Message) for each in request.messages)
        return
    assert 0 < len(reason.encode()) < 1000  # and so it can be sent


@seeded
@given(st.dictionaries(st.sampled_from(sorted(ChatRequest.model_fields)) | TEXT, JSON, max_size=2))
def test_any_value_in_any_field(fields):
    assert_read_or_refused(json.dumps(HELLO | fields).encode())


@seeded
@given(
    JSON
    | st.lists(
        st.fixed_dictionaries({"type": WORDS}, optional={"text": JSON, "image_url": JSON}),
        max_size=2,
    )
)
def test_any_content(content):
    body = {"messages": [{"role": "user", "content": content}]}
    assert_read_or_refused(json.dumps(body).encode())


@seeded
@given(st.integers(0, 50), st.integers(0, 3), st.binary(max_size=3))
def test_any_damage_to_a_body(at, dropped, added):
    body = json.dumps(HELLO).encode()
    assert_read_or_refused(body[:at] + added + body[at + dropped :])


def depth_of(value):
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(depth_of, value), default=0) if isinstance(value, list) else 0


@seeded
@given(JSON)
def test_brackets_in_strings_do_not_count_as_nesting(value):
    text = json.dumps([value])
    depth = depth_of(json.loads(text))
    assert json.dumps(load_json(text, "it", Limits(max_json_depth=depth))) == text
    with pytest.raises(InvalidRequest, match="--max-json-depth"):
        load_json(f"[{text}]", "it", Limits(max_json_depth=depth))
