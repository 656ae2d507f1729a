"""What one request leaves in traces, metrics and logs, and tells its client of itself."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from triptych import v1 as pb
from triptych.multimodal.messages import span_attributes
from triptych.protocol.names import finish_name
from triptych.telemetry.logs import logged_request
from triptych.telemetry.tracing import span
from triptych_gateway.metrics import GatewayMetrics
from triptych_gateway.outputs.outbox import Send
from triptych_gateway.request.generation import PreparedRequest

Fingerprint = Callable[[pb.ModelIdentity], str]

STAGES_IN_ORDER = ("prepare", "encode", "prefill", "decode")
SAMPLING_ATTRIBUTES = (
    "frequency_penalty",
    "max_tokens",
    "presence_penalty",
    "seed",
    "temperature",
    "top_k",
    "top_p",
)


class RequestStats:
    """One request's id, token counts and stage times. Every message to its client passes through.

    The span's attribute names follow OpenTelemetry's GenAI semantic conventions.
    """

    def __init__(self, metrics: GatewayMetrics, send: Send, fingerprint: Fingerprint) -> None:
        self.model = pb.ModelIdentity()  # of the workers that answer
        self._fingerprint = fingerprint
        self._send = send
        self.request_id = secrets.token_hex(12)
        self._metrics = metrics
        self._timings = pb.Timings()
        self._usage = pb.Usage()
        self._choices = 1
        self._finish_reasons: dict[int, str] = {}  # by choice
        self._last_token_at: dict[int, float] = {}  # by choice
        self._failed_stage = "gateway"
        self._open_stages: Counter[str] = Counter()
        self._encode_ended_at = 0.0
        self._started = time.perf_counter()

    @contextmanager
    def request(self, model: str) -> Iterator[None]:
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "triptych",
            "gen_ai.request.model": model,
            "gen_ai.response.model": model,
            "gen_ai.response.id": self.request_id,
        }
        with (
            span(f"chat {model}", attributes) as self._span,
            logged_request(self.request_id, self._end),
        ):
            yield

    def _end(self, code: str) -> None:
        self._metrics.count_request(self._failed_stage, code)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Traces and times a stage. Of several answers or attempts, the longest is reported."""
        started = time.perf_counter()
        self._open_stages[name] += 1
        try:
            with span(name):
                yield
        except Exception:
            self._failed_stage = name
            raise
        finally:
            self._open_stages[name] -= 1
        ended = time.perf_counter()
        if name == "encode":
            self._encode_ended_at = ended
        elif name == "prefill":
            # It may begin during the encode. Only what is left of it then delays the answer.
            started = max(started, self._encode_ended_at)
        seconds = ended - started
        field = f"{name}_seconds"
        setattr(self._timings, field, max(seconds, getattr(self._timings, field)))
        self._metrics.stage.labels(name).observe(seconds)

    def current_stage(self) -> str:
        """Stages overlap, and the earliest is the one that the others wait for."""
        return next((name for name in STAGES_IN_ORDER if self._open_stages[name]), "waiting")

    def record_cached(self, tokens: int) -> None:
        """Only the call that gives the request's first token counts."""
        if not self._last_token_at:
            self._usage.cached_tokens = tokens
            self._metrics.tokens.labels("cached").inc(tokens)
            self._span.set_attribute("gen_ai.usage.cache_read.input_tokens", tokens)

    def count_reasoning_token(self) -> None:
        self._usage.reasoning_tokens += 1

    def record_retry(self) -> None:
        self._metrics.retries.labels(self._failed_stage).inc()
        self._failed_stage = "gateway"

    def record_prepared(self, prepared: PreparedRequest) -> None:
        self._choices = len(prepared.samplings)
        self._usage.prompt_tokens = len(prepared.prompt.token_ids)
        self._metrics.tokens.labels("prompt").inc(self._usage.prompt_tokens)
        self._span.set_attribute("gen_ai.usage.input_tokens", self._usage.prompt_tokens)
        self._span.set_attribute("gen_ai.request.choice.count", self._choices)
        self._span.set_attributes(span_attributes(prepared.images))
        for name in SAMPLING_ATTRIBUTES:
            self._span.set_attribute(f"gen_ai.request.{name}", getattr(prepared.samplings[0], name))

    def send(self, response: pb.GenerateResponse) -> None:
        """Counts a message, and adds what the first and the last say of the whole request."""
        if not self._last_token_at:
            self._complete_first(response)
        if response.tokens:
            self._record_tokens(response.choice_index, len(response.tokens))
        if response.finish_reason:
            self._finish_reasons[response.choice_index] = finish_name(response.finish_reason)
        if len(self._finish_reasons) == self._choices:
            self._complete_last(response)
        self._send(response)

    def _complete_first(self, response: pb.GenerateResponse) -> None:
        response.request_id = self.request_id
        response.system_fingerprint = self._fingerprint(self.model)
        seconds = time.perf_counter() - self._started
        self._metrics.first_token.observe(seconds)
        self._span.set_attribute("gen_ai.response.time_to_first_chunk", seconds)

    def _complete_last(self, response: pb.GenerateResponse) -> None:
        response.request_id = self.request_id
        response.system_fingerprint = self._fingerprint(self.model)
        response.usage.CopyFrom(self._usage)
        response.timings.CopyFrom(self._timings)
        reasons = [reason for _, reason in sorted(self._finish_reasons.items())]
        self._span.set_attribute("gen_ai.response.finish_reasons", reasons)
        self._span.set_attribute("gen_ai.usage.output_tokens", self._usage.completion_tokens)

    def _record_tokens(self, choice: int, count: int) -> None:
        now = time.perf_counter()
        if choice in self._last_token_at:
            for _ in range(count):
                self._metrics.inter_token.observe((now - self._last_token_at[choice]) / count)
        self._last_token_at[choice] = now
        self._usage.completion_tokens += count
        self._metrics.completion_tokens.inc(count)
