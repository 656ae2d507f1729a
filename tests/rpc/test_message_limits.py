"""Counting a message's fields before it is parsed."""

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.rpc.message_limits import parse_message

KIND = pb.GenerateRequest.DESCRIPTOR
seeded = settings(deadline=None, derandomize=True, max_examples=100)


@seeded
@given(st.lists(st.lists(st.text(min_size=8, max_size=200), min_size=1), min_size=1))
async def test_every_field_counts_once_whatever_its_text(texts):
    messages = [{"parts": [{"text": text} for text in parts]} for parts in texts]
    request = pb.GenerateRequest(messages=messages, sampling={"seed": -1, "top_p": 0.5})
    fields = len(texts) + 2 * sum(map(len, texts)) + 3
    assert await parse_message(request.SerializeToString(), KIND, fields) == request
    with pytest.raises(InvalidRequest, match="--max-json-items"):
        await parse_message(request.SerializeToString(), KIND, fields - 1)


@seeded
@given(st.binary(min_size=3, max_size=30))
async def test_any_bytes_are_parsed_as_protobuf_does_or_refused(data):
    try:
        expected = pb.GenerateRequest.FromString(data)
    except DecodeError:
        with pytest.raises(InvalidRequest):
            await parse_message(data, KIND, 1)
    else:
        assert await parse_message(data, KIND, len(data)) == expected
