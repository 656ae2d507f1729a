"""Sends requests, through refusals and outages."""

import asyncio
import math
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, NoReturn

import httpx2

from triptych.client.http_transport import reply_error
from triptych.errors import RETRY_AFTER_SECONDS, InvalidRequest, Unavailable
from triptych.protocol.status import adapted_fingerprint
from triptych_cli.batch.endpoint import Endpoint, json_body
from triptych_cli.batch.items import ANSWER_CUT, PROXY_LIMIT, BatchItem, BatchStopped
from triptych_cli.batch.progress import BatchProgress
from triptych_cli.batch.results import Outcome, fingerprint_change, is_cut
from triptych_cli.batch.upload import Upload

POLL_SECONDS = 0.5
MOST_ATTEMPTS = 4  # for one request. Neither a refusal nor the wait for an outage's end is one.
FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 120
RESEND_GAP_SECONDS = 0.2
UNAVAILABLE = Unavailable.code.lower()


class Sender:
    """The gate that every request passes. It is shut while the stack is away."""

    def __init__(self, endpoint: Endpoint, progress: BatchProgress, wait_seconds: float) -> None:
        self.model = ""  # the workers' fingerprint
        self.system_fingerprint = ""  # the base model's, which must last for the whole run
        # Each name's adapter's digest, as at the start. None stands for the caller's default.
        self.adapters: dict[str | None, str] = {}
        self.embedding_rows = 0  # that the encoders can cache
        self._used_names: set[str] = set()
        self._endpoint = endpoint
        self._progress = progress
        self._wait_seconds = wait_seconds
        self._is_up = asyncio.Event()
        self._in_flight = 0
        self._resending = asyncio.Lock()

    async def wait_until_ready(self) -> None:
        deadline = None
        while True:
            try:
                status = await self._endpoint.status()
                if status["ready"]:
                    break
                problem = status["problem"]
            except (Unavailable, InvalidRequest) as error:
                problem = f"no gateway answers at {self._endpoint.url} ({error})"
            self._is_up.clear()
            if deadline is None:
                deadline = time.monotonic() + self._wait_seconds
                self._progress.tell(f"Waiting for up to {self._wait_seconds:g} s: {problem}")
            if time.monotonic() >= deadline:
                raise BatchStopped(f"gave up after {self._wait_seconds:g} s of waiting: {problem}")
            await asyncio.sleep(POLL_SECONDS)
        if not (serving := status.get("system_fingerprints")) or "models" not in status:
            raise BatchStopped("the gateway does not say which weights it serves; upgrade it")
        if not self.model:
            self.model = min(each["fingerprint"] for each in status["workers"] if each["healthy"])
            self.system_fingerprint = serving[0]
            self.adapters = {name: digest or "" for name, digest in status["models"].items()}
            self.adapters[None] = self.adapters.get(status["model"], "")
            encoders = [each for each in status["workers"] if each["role"] == "encoder"]
            pools = [each["pools"]["embeddings"] for each in encoders if each["healthy"]]
            self.embedding_rows = sum(each["total_rows"] for each in pools)
            if len(serving) > 1:
                raise BatchStopped("the gateway serves several weights or dtypes under one name")
        for fingerprint in serving:
            self._check_unchanged(fingerprint, self.system_fingerprint)
        for name in self._used_names:
            if (status["models"].get(name) or "") != self.adapters.get(name, ""):
                raise BatchStopped(f"the adapter {name!r} has been unloaded or replaced")

    def fingerprint_of(self, model: str | None) -> str:
        return adapted_fingerprint(self.system_fingerprint, self.adapters.get(model, ""))

    def _check_unchanged(self, found: str, expected: str) -> None:
        if found != expected:
            change = fingerprint_change(expected, found)
            raise BatchStopped(f"the answers would now come from {change}")

    async def watch(self) -> NoReturn:
        """Keep the gate in step with the stack. It raises if an outage lasts too long."""
        while True:
            await self.wait_until_ready()
            self._is_up.set()
            self._progress.show(self._in_flight)
            await asyncio.sleep(POLL_SECONDS)

    async def send(self, item: BatchItem, upload: Upload) -> Outcome:
        failures = 0
        while True:
            await self._is_up.wait()
            outcome, headers = await self._send_once(item, upload)
            if not outcome.is_stack_fault:
                return outcome
            is_refusal = outcome.response is not None and outcome.response["status_code"] == 429
            if not is_refusal:
                failures += 1
                self._is_up.clear()  # until it is known that the same model is still there
            if failures == MOST_ATTEMPTS or headers.get("x-should-retry") == "false":
                return outcome
            usual = RETRY_AFTER_SECONDS if is_refusal else FIRST_PAUSE_SECONDS * 2 ** (failures - 1)
            pause = retry_after(headers.get("retry-after", "")) or usual
            await asyncio.sleep(pause)
            self._progress.retries += 1
            if is_refusal:  # or all that were refused together would come back together
                async with self._resending:
                    await asyncio.sleep(RESEND_GAP_SECONDS)

    async def _send_once(self, item: BatchItem, upload: Upload) -> tuple[Outcome, httpx2.Headers]:
        self._in_flight += 1
        try:
            response = await self._endpoint.post(item.route, upload)
        except Unavailable as error:
            return Outcome.failure(UNAVAILABLE, f"the connection failed: {error}"), httpx2.Headers()
        finally:
            self._in_flight -= 1
        body = json_body(response)
        # A poll could miss a change, or meet only one of the gateways behind a load balancer.
        if model := body.get("model"):
            self._used_names.add(model)
            expected = self.fingerprint_of(model)
            self._check_unchanged(body.get("system_fingerprint", expected), expected)
        return _outcome(item, response, body), response.headers


def retry_after(header: str) -> float | None:
    """The seconds that a Retry-After header asks for. It holds a number or a date."""
    seconds = math.nan
    with suppress(ValueError):
        seconds = parsedate_to_datetime(header).timestamp() - time.time()
    with suppress(ValueError):
        seconds = float(header)
    return min(seconds, LONGEST_PAUSE_SECONDS) if seconds > 0 else None


def _outcome(item: BatchItem, response: httpx2.Response, body: dict[str, Any]) -> Outcome:
    status = response.status_code
    request_id = response.headers.get("x-request-id")
    record = {"status_code": status, "request_id": request_id, "body": body}
    if status == 200 and body.keys() & {"choices", "output", "data", "results"}:
        if not (is_cut(body) and item.wants_json):
            return Outcome(record, is_cut=is_cut(body))
        # It has no `response`, since a reader that checks only the status would take it as good.
        message = "the answer reached the length limit before its JSON was complete"
        return Outcome(error={"code": ANSWER_CUT, "message": message, "body": body})
    code = _error_code(status, body)
    return Outcome.failure(code, str(reply_error(response)), record if status != 200 else None)


def _error_code(status: int, body: object) -> str:
    match body:
        case {"error": {"code": str(code)}}:
            return code
    return PROXY_LIMIT if status == 413 else UNAVAILABLE  # from a proxy
