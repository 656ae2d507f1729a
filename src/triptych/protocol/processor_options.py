"""`mm_processor_kwargs`: from the JSON that users write to a `ProcessorOptions` message."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message

from triptych import v1 as pb
from triptych.errors import InvalidRequest

SAMPLING_OPTIONS = ("fps", "num_frames")


def parse_processor_options(text: str) -> pb.ProcessorOptions:
    """Read the value of a flag."""
    return read_processor_options(load_processor_kwargs(text))


def load_processor_kwargs(text: str) -> dict[str, Any]:
    """The JSON object in a flag, whose options have not been checked."""
    try:
        given = json.loads(text or "{}")
    except ValueError:
        given = None
    if not isinstance(given, dict):
        raise InvalidRequest(
            f'mm_processor_kwargs must be JSON like {{"max_pixels": 1000000}}, not {text[:100]!r}'
        )
    return given


def read_processor_options(given: Mapping[str, Any] | None) -> pb.ProcessorOptions:
    options = pb.ProcessorOptions()
    known = options.DESCRIPTOR.fields_by_name
    for name, value in (given or {}).items():
        if name not in known:
            raise InvalidRequest(
                f"mm_processor_kwargs has no option {name[:50]!r}, only {', '.join(known)}"
            )
        try:
            # An empty list would pass for an empty message.
            json_format.ParseDict({name: "[]" if value == [] else value}, options)
        except json_format.ParseError:
            written = json.dumps(value, default=repr)[:100]
            raise InvalidRequest(f"mm_processor_kwargs: {name} cannot be {written}") from None
    return options


def given_options(options: Message) -> Iterator[tuple[str, Any]]:
    """The name and value of each option that is set. One in `size` is like "size.longest_edge"."""
    for field, value in options.ListFields():
        if isinstance(value, Message):
            yield from ((f"{field.name}.{name}", inner) for name, inner in given_options(value))
        else:
            yield field.name, value


def sampling_options(options: pb.ProcessorOptions) -> dict[str, Any]:
    """Those that are set of the options that choose a video's frames."""
    return {name: value for name, value in given_options(options) if name in SAMPLING_OPTIONS}


def without_sampling(options: pb.ProcessorOptions) -> pb.ProcessorOptions:
    others = merged(pb.ProcessorOptions(), options)
    others.ClearField("fps")
    others.ClearField("num_frames")
    others.ClearField("use_audio_in_video")
    return others


def merged(defaults: pb.ProcessorOptions, overrides: pb.ProcessorOptions) -> pb.ProcessorOptions:
    options = pb.ProcessorOptions()
    options.CopyFrom(defaults)
    options.MergeFrom(overrides)
    return options
