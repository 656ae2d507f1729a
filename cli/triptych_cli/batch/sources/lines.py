"""An input file of OpenAI's Batch API as a batch: one request on each line."""

import hashlib
import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from triptych.errors import InvalidRequest
from triptych_cli.batch.items import CHAT_COMPLETIONS, ROUTES, BatchItem, BatchStopped
from triptych_cli.batch.upload import FileChanged, FileStamp, Upload

BETWEEN_TOKENS = re.compile(r"[ \t\r\n]*[{:,][ \t\r\n]*")
DECODER = json.JSONDecoder()


class LinesSource:
    """A batch file. Each body is sent byte for byte, so it means what it would mean to curl."""

    options: object = "batch file"
    max_tokens: int | None = None
    tries_twice = False

    def __init__(self, path: Path, adapters: dict[str | None, str]) -> None:
        """`adapters` is as in `Sender`."""
        self._path = path
        self._adapters = adapters
        self._served_models = list(filter(None, adapters))

    async def items(self) -> AsyncIterator[BatchItem]:
        with self._path.open("rb") as file:
            stamp = FileStamp.of(file)
            for number, line in enumerate(file, 1):
                item = BatchItem(None, f"line {number}", str(self._path), stamp=stamp)
                if read := self._read(item, line, end=file.tell()):
                    yield read

    async def digest(self, item: BatchItem) -> str:
        return item.digest

    @asynccontextmanager
    async def upload(self, item: BatchItem) -> AsyncIterator[Upload]:
        assert item.stamp
        try:
            with self._path.open("rb") as file:
                yield Upload(file, item.stamp, item.digest, item.span)
        except (FileChanged, FileNotFoundError):
            raise BatchStopped(f"{self._path} changed during the run") from None

    def _read(self, item: BatchItem, line: bytes, end: int) -> BatchItem | None:
        """Fill in an item from its line, which ends at this offset. An empty line has none."""
        try:
            text = line.decode("utf-8-sig")
            if not text.strip():
                return None
            request = json.loads(text.rstrip("\r\n"))
            item = replace(item, custom_id=_custom_id(request))
            if not isinstance(request.get("body"), dict):
                raise InvalidRequest("its `body` must be an object")
        except UnicodeError:
            return replace(item, problem="it is not UTF-8 text; save the file as UTF-8")
        except json.JSONDecodeError as error:
            return replace(item, problem=f"it is not JSON: {error.msg}, at column {error.pos + 1}")
        except (InvalidRequest, RecursionError, ValueError) as error:
            return replace(item, problem=str(error))
        first, last = _find_member(text, "body")
        body = text[first:last].encode()
        body_end = end - len(text[last:].encode())
        route = request.get("url", CHAT_COMPLETIONS)
        model = request["body"].get("model")
        adapter = self._adapters.get(str(model) if model else None, "")
        return replace(
            item,
            route=route,
            problem=self._find_problem(request),
            digest=hashlib.sha256(ascii(route).encode() + body + adapter.encode()).hexdigest(),
            span=(body_end - len(body), body_end),
            wants_json=_wants_json(request["body"]),
        )

    def _find_problem(self, request: dict[str, Any]) -> str:
        model = request["body"].get("model")
        if request.get("method", "POST") != "POST":
            return "its `method` must be POST"
        if request.get("url", CHAT_COMPLETIONS) not in ROUTES:
            return f"its `url` must be one of {', '.join(ROUTES)}"
        if request["body"].get("stream"):
            return "a batch cannot stream; leave out `stream`"
        if model and model not in self._served_models:
            served = ", ".join(map(repr, self._served_models))
            return (
                f"model {model!r:.200} is not served, only {served}. Leave out `model`, or start "
                "the gateway with --served-model-name"
            )
        return ""


def _custom_id(request: object) -> str:
    if not isinstance(request, dict):
        raise InvalidRequest("it must be a JSON object, with `custom_id` and `body`")
    custom_id = request.get("custom_id")
    if not custom_id or not isinstance(custom_id, str):
        raise InvalidRequest("its `custom_id` must be a string that is not empty")
    return custom_id


def _find_member(text: str, name: str) -> tuple[int, int]:
    """Where a member's value lies in a valid JSON object. Writing it anew would round numbers."""
    span, at = (0, 0), 0
    while before_name := BETWEEN_TOKENS.match(text, at):
        found, at = DECODER.raw_decode(text, before_name.end())
        colon = BETWEEN_TOKENS.match(text, at)
        assert colon
        _, at = DECODER.raw_decode(text, colon.end())
        if found == name:
            span = (colon.end(), at)
    return span


def _wants_json(body: dict[str, Any]) -> bool:
    match body:
        case {"response_format": {"type": "json_schema" | "json_object"}}:
            return True
        case {"text": {"format": {"type": "json_schema" | "json_object"}}}:
            return True
        case {"structured_outputs": {"json": dict() | str()} | {"json_object": True}}:
            return True
    return body.get("guided_json") is not None
