"""A line of the output, in the shape of OpenAI's Batch API.

Its `id` is made of hashes of what it answers. The output is thus a run's whole state, and nothing
beside it can fall out of step with it.
"""

import hashlib
import json
import re
from dataclasses import dataclass, replace
from typing import Any, Self

from triptych_cli.batch.items import PERMANENT_CODES, PROXY_LIMIT

OTHER_MODEL = "another model, or the same in another dtype"
ID_PREFIX = "batch_req_"
LINE_START = f'{{"id":"{ID_PREFIX}'.encode()
# Version 1 of the output has no system fingerprint.
ID = re.compile(rf"{ID_PREFIX}([0-9a-f]{{12}})_([0-9a-f]{{12}})_([0-9a-f]{{24}})(?:_(fp_\w+))?")


@dataclass(frozen=True)
class Outcome:
    """How a request ended. It has succeeded if it has no error."""

    response: dict[str, Any] | None = None
    error: dict[str, Any] | None = None
    is_cut: bool = False  # by the length limit, or as a loop

    @classmethod
    def failure(cls, code: str, message: str, response: dict[str, Any] | None = None) -> Self:
        return cls(response, {"code": code, "message": message})

    @property
    def choice(self) -> dict[str, Any]:
        """The first of a chat completion that has succeeded."""
        choice: dict[str, Any] = (self.response or {})["body"]["choices"][0]
        return choice

    @property
    def is_transient(self) -> bool:
        return self.error is not None and self.error["code"] not in PERMANENT_CODES

    @property
    def is_stack_fault(self) -> bool:
        """Whether this run may fare better with it, as it would not against a proxy's limit."""
        return self.error is not None and self.error["code"] not in (*PERMANENT_CODES, PROXY_LIMIT)


@dataclass(frozen=True)
class ResultLine:
    """An outcome, with the hashes of the model, the options and the content that gave it."""

    model_hash: str
    options_hash: str
    request_hash: str
    system_fingerprint: str | None
    custom_id: str | None
    outcome: Outcome

    @classmethod
    def parse(cls, line: bytes) -> Self:
        """Raises `ValueError` for anything that `to_bytes` did not write."""
        match json.loads(line.decode("utf-8-sig")):
            case {
                "id": str(line_id),
                "custom_id": str() | None as custom_id,
                "response": dict() | None as response,
                "error": {"code": str(), "message": str()} | None as error,
            } if hashes := ID.fullmatch(line_id):
                outcome = Outcome(response, error, is_cut(response and response.get("body")))
                return cls(hashes[1], hashes[2], hashes[3], hashes[4], custom_id, outcome)
        raise ValueError("it is not a result")

    def to_bytes(self) -> bytes:
        hashes = self.model_hash, self.options_hash, self.request_hash, self.system_fingerprint
        line = {
            "id": ID_PREFIX + "_".join(filter(None, hashes)),
            "custom_id": self.custom_id,
            "response": self.outcome.response,
            "error": self.outcome.error,
        }
        # As ASCII, since many programs would also split a line at a character such as U+2028.
        return json.dumps(line, separators=(",", ":")).encode() + b"\n"


class ResultSigner:
    """The maker of a run's result lines, which can tell whether an older line still holds."""

    def __init__(
        self, model: object, system_fingerprint: str, options: object, max_tokens: int | None
    ) -> None:
        self.system_fingerprint = system_fingerprint
        self.model_hash = _hash(model)[:12]
        self.options_hash = _hash(options)[:12]
        self._max_tokens = max_tokens

    def sign(self, custom_id: str | None, digest: str, outcome: Outcome) -> ResultLine:
        # An answer that ended by itself is the same under any limit that it fits in.
        limit = self._max_tokens if outcome.is_cut or outcome.error else "any"
        request_hash = _hash([custom_id, digest, limit])[:24]
        hashes = self.model_hash, self.options_hash, request_hash, self.system_fingerprint
        return ResultLine(*hashes, custom_id, outcome)

    def still_holds(self, result: ResultLine, digest: str) -> bool:
        fingerprint = result.system_fingerprint or self.system_fingerprint
        signed = self.sign(result.custom_id, digest, result.outcome)
        return replace(result, system_fingerprint=fingerprint) == signed


def is_cut(body: object) -> bool:
    """Whether the length limit or a loop ended an answer, in a chat completion or in a response."""
    match body:
        case {"choices": list(choices)}:
            return any(each.get("finish_reason") in ("length", "repetition") for each in choices)
        case {"status": "incomplete"}:
            return True
    return False


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def fingerprint_change(before: str, now: str) -> str:
    """What differs between two system fingerprints: the weights, the defaults or the adapter."""
    old, new = before.split("_"), now.split("_")
    if old[:2] != new[:2]:
        return OTHER_MODEL
    if old[3:] != new[3:]:
        return "another adapter"
    return (
        "a gateway with other defaults: its chat template, --image-detail, --max-image-tokens, "
        "--mm-processor-kwargs, --pdf-dpi or --separate-reasoning"
    )
