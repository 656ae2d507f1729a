"""Parses a stranger's protobuf message within bounded time and memory."""

import asyncio
from collections.abc import Iterator
from typing import Any

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from triptych.errors import InvalidRequest
from triptych.heap import LARGE_BYTES, trim_heap

# Protobuf's wire types. The two that are not named here, which mark groups, have no value.
VARINT = 0
LENGTH_DELIMITED = 2
FIXED_BYTES = {1: 8, 5: 4}
SMALLEST_FIELD_BYTES = 2
PACKED_BYTES_PER_FIELD = 8  # a list of numbers takes far less memory than one of messages


async def parse_message(data: bytes, kind: Descriptor, most_fields: int) -> Any:
    """Counts the fields first, since parsing makes an empty one twenty times its size."""
    try:
        if len(data) > most_fields * SMALLEST_FIELD_BYTES:
            await asyncio.to_thread(_check_fields, data, kind, most_fields)
        if len(data) > LARGE_BYTES:
            await asyncio.to_thread(trim_heap)  # of the buffers in which it arrived
        return GetMessageClass(kind).FromString(data)
    except DecodeError:
        raise InvalidRequest(f"the message is not a valid {kind.full_name}") from None


def _check_fields(data: bytes, kind: Descriptor, most_fields: int) -> None:
    count = 0
    messages = [(memoryview(data), kind)]
    while messages:
        message, kind = messages.pop()
        for number, value in _fields(message):
            count += 1
            field = kind.fields_by_number.get(number)
            if field and value:
                if field.message_type:
                    messages.append((value, field.message_type))
                elif field.type not in (field.TYPE_STRING, field.TYPE_BYTES):
                    count += len(value) // PACKED_BYTES_PER_FIELD
            if count > most_fields:
                raise InvalidRequest(
                    f"the message has more than {most_fields} fields (--max-json-items)"
                )


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview | None]]:
    """Each field's number, and its bytes if it is length-delimited."""
    at = 0
    while at < len(message):
        tag, at = _read_varint(message, at)
        number, wire_type = divmod(tag, 8)
        value = None
        if wire_type == LENGTH_DELIMITED:
            length, at = _read_varint(message, at)
            value = message[at : at + length]
            at += length
        elif wire_type == VARINT:
            _, at = _read_varint(message, at)
        else:
            at += FIXED_BYTES.get(wire_type, 0)
        yield number, value


def _read_varint(message: memoryview, at: int) -> tuple[int, int]:
    """The number, and where it ends. It has seven bits in each of at most ten bytes."""
    if at < len(message) and message[at] < 0x80:  # as nearly all are
        return message[at], at + 1
    number = 0
    for index, byte in enumerate(message[at : at + 10]):
        number |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return number, at + index + 1
    raise DecodeError
