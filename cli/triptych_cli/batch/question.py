"""What is asked about each file, as the body of a chat completion or of an embedding."""

import json
import mimetypes
from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from triptych_cli.file_kinds import timed_kind

CONTENT = "data:;base64,"  # the gateway knows a file by its content, and ignores a media type
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # the last two are BigTIFF's
HEAD_BYTES = 2048  # more than `pdf.is_pdf` reads
MOST_PAGES = 100_000  # of one document

ContentPart = dict[str, Any]

# The content part for each kind of file, given the detail and the pages. A kind other than
# "document" is the first half of a media type.
PARTS: dict[str, Callable[[str, str], ContentPart]] = {
    "document": lambda detail, pages: {
        "type": "file",
        "file": {"file_data": CONTENT, "detail": detail, "pages": pages or None},
    },
    "image": lambda detail, _: {
        "type": "image_url",
        "image_url": {"url": CONTENT, "detail": detail},
    },
    "video": lambda *_: {"type": "video_url", "video_url": {"url": CONTENT}},
    "audio": lambda *_: {"type": "audio_url", "audio_url": {"url": CONTENT}},
}


def kind_by_name(path: str) -> str | None:
    path = f"/{path}"  # the slash keeps it from being a URL
    if timed := timed_kind(path):  # a host's table of media types may lack some, such as MKV's
        return timed
    media_type = mimetypes.guess_type(path)[0] or ""
    kind = "document" if media_type == "application/pdf" else media_type.partition("/")[0]
    return kind if kind in PARTS else None


@dataclass(frozen=True)
class FileQuestion:
    """The prompt and the options that go with every file of a folder."""

    prompt: str | None
    system: str | None
    schema: str | None  # as text, which keeps every digit of its numbers
    detail: str
    max_tokens: int | None
    temperature: float
    seed: int | None
    mm_processor_kwargs: dict[str, Any] | None
    skip_special_tokens: bool
    model: str | None = None
    file_fields: dict[str, Any] | None = None  # other fields of a document's part
    more: dict[str, Any] | None = None  # other fields of the body
    route: str | None = None  # if not that of chat completions

    def body(self, parts: list[ContentPart]) -> dict[str, Any]:
        prompt = self.prompt
        if prompt is None and self.schema:  # the model never sees the format itself
            shown = json.dumps(json.loads(self.schema), ensure_ascii=False)
            prompt = f"Answer in JSON that follows this schema: {shown}"
        content = [*parts, {"type": "text", "text": prompt}] if prompt else parts
        opening = [{"role": "system", "content": self.system}] if self.system else []
        output_format = {"type": "json_schema", "json_schema": {"schema": self.schema}}
        body = {
            "mm_processor_kwargs": self.mm_processor_kwargs,
            "messages": [*opening, {"role": "user", "content": content}],
        }
        of_answers = {
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
            "seed": self.seed,
            "skip_special_tokens": self.skip_special_tokens,
            "response_format": output_format if self.schema else None,
        }
        model = {"model": self.model} if self.model else {}
        return {**({} if self.route else of_answers), **body, **model, **(self.more or {})}

    def trial_body(self) -> dict[str, Any]:
        """A request that is wrong only if every file's would be."""
        return self.body([{"type": "text", "text": "."}])

    def around_file(self, kind: str, pages: str) -> tuple[bytes, bytes]:
        """The body's JSON before a file's base64, and after it."""
        part = PARTS[kind](self.detail, pages)
        if kind == "document":
            part["file"] |= self.file_fields or {}
        text = json.dumps(self.body([part]))
        # The file comes first in its message, and no quote in the user's own text is bare.
        part_start = text.index('{"role": "user"')
        at = text.index(CONTENT, part_start) + len(CONTENT)
        return text[:at].encode(), text[at:].encode()

    def identity(self) -> object:
        """What two runs must share for their answers to go into one file.

        It leaves out `max_tokens`, the schema's layout, the model's name, and options that are
        unset, so that a release which adds one can carry on an older output.
        """
        schema = self.schema and repr(json.loads(self.schema, parse_float=Decimal))
        options = vars(replace(self, max_tokens=None, model=None, schema=schema))
        return {name: value for name, value in options.items() if value is not None}
