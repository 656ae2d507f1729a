"""What one request leaves in traces, metrics and logs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from triptych import v1 as pb
from triptych.names import finish_name
from triptych.telemetry.logs import logged_request
from triptych.telemetry.tracing import span
from triptych_gateway.metrics import GatewayMetrics

SAMPLING_ATTRIBUTES = ("max_tokens", "seed", "temperature", "top_k", "top_p")


class Observer:
    """Attribute names follow OpenTelemetry's GenAI semantic conventions."""

    def __init__(self, metrics: GatewayMetrics) -> None:
        self.timings = pb.Timings()
        self._metrics = metrics
        self._stage = "gateway"
        self._last_token: float | None = None
        self._started = time.perf_counter()

    @contextmanager
    def request(self, request_id: str, model: str) -> Iterator[None]:
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "triptych",
            "gen_ai.request.model": model,
            "gen_ai.response.model": model,
            "gen_ai.response.id": request_id,
        }
        with span(f"chat {model}", attributes) as self._span, logged_request(request_id, self._end):
            yield

    def _end(self, code: str) -> None:
        self._metrics.count_request(self._stage, code)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self._stage, started = name, time.perf_counter()
        with span(name):
            yield
        seconds = time.perf_counter() - started
        setattr(self.timings, f"{name}_seconds", seconds)
        self._metrics.stage.labels(name).observe(seconds)
        self._stage = "gateway"

    def see_prepared(self, prompt: pb.Prompt, sampling: pb.Sampling) -> None:
        self._metrics.tokens.labels("prompt").inc(len(prompt.token_ids))
        self._span.set_attribute("gen_ai.usage.input_tokens", len(prompt.token_ids))
        self._span.set_attribute("triptych.images", len(prompt.images))
        for name in SAMPLING_ATTRIBUTES:
            self._span.set_attribute(f"gen_ai.request.{name}", getattr(sampling, name))

    def see_response(self, response: pb.GenerateResponse) -> None:
        if count := len(response.tokens):
            self._see_tokens(count)
        if response.finish_reason:
            response.timings.CopyFrom(self.timings)
            reason = finish_name(response.finish_reason)
            self._span.set_attribute("gen_ai.response.finish_reasons", [reason])
            self._span.set_attribute("gen_ai.usage.output_tokens", response.usage.completion_tokens)

    def _see_tokens(self, count: int) -> None:
        now = time.perf_counter()
        if self._last_token is None:
            self._metrics.first_token.observe(now - self._started)
            self._span.set_attribute("gen_ai.response.time_to_first_chunk", now - self._started)
        else:
            for _ in range(count):
                self._metrics.inter_token.observe((now - self._last_token) / count)
        self._last_token = now
        self._metrics.tokens.labels("completion").inc(count)
