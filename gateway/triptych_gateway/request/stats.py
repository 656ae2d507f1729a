"""What one request leaves in traces, metrics and logs, and tells its client of itself."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from triptych import v1 as pb
from triptych.multimodal.messages import span_attributes
from triptych.protocol.names import finish_name
from triptych.protocol.status import adapted_fingerprint
from triptych.telemetry.requests import current_request
from triptych.telemetry.tracing import span
from triptych_gateway.callers.quotas import TokenBucket
from triptych_gateway.metrics import GatewayMetrics
from triptych_gateway.outputs.outbox import Send
from triptych_gateway.request.generation import GenerationRequest, PreparedRequest
from triptych_gateway.request.timings import ReportWork, RequestTimer

Fingerprint = Callable[[pb.ModelIdentity], str]

OPERATIONS = {"embed": "embeddings", "score": "score"}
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
    """One prompt's id, token counts and stage times. Every message to its client passes through.

    The span's attribute names follow OpenTelemetry's GenAI semantic conventions.
    """

    def __init__(
        self, metrics: GatewayMetrics, send: Send, fingerprint: Fingerprint, bucket: TokenBucket
    ) -> None:
        self.model = pb.ModelIdentity()  # of the workers that answer
        self._fingerprint = fingerprint
        self._adapter_digest = ""
        self._bucket = bucket
        self._send = send
        self._record = current_request()
        self.request_id = self._record.own_id  # by which workers know its calls from any other's
        self._metrics = metrics
        self._timer = RequestTimer()
        self._usage = pb.Usage()
        self._choices = 1
        self._finish_reasons: dict[int, str] = {}  # by choice
        self._last_token_at: dict[int, float] = {}  # by choice
        self._started = time.perf_counter()

    @contextmanager
    def request(self, request: GenerationRequest) -> Iterator[None]:
        model, operation = request.model, "text_completion" if request.raw_prompt else "chat"
        operation = OPERATIONS.get(request.task, operation)
        attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "triptych",
            "gen_ai.request.model": model,
            "gen_ai.response.model": model,
            "gen_ai.response.id": self.request_id,
        }
        with span(f"{operation} {model}", attributes) as self._span:
            try:
                yield
            finally:
                self._end()

    def _end(self) -> None:
        seconds = self._timer.seconds()
        figures = self._record.figures  # of all the request's prompts
        for counted, count in self._usage.ListFields():
            figures[counted.name] = figures.get(counted.name, 0) + count
        figures |= seconds
        self._span.set_attributes({f"triptych.{name}": each for name, each in seconds.items()})
        self._span.set_attribute("triptych.request.id", self._record.id)
        for name, each in seconds.items():
            if name.endswith("_wait_seconds") and each:
                self._metrics.wait.labels(name.removesuffix("_wait_seconds")).observe(each)

    @contextmanager
    def stage(self, name: str) -> Iterator[ReportWork]:
        """Traces and times a stage. Yields what takes its worker's account of that time."""
        started = time.perf_counter()
        try:
            with span(name), self._timer.stage(name) as report_work:
                yield report_work
        except Exception:
            self._record.failed_stage = name
            raise
        self._metrics.stage.labels(name).observe(time.perf_counter() - started)

    def current_stage(self) -> str:
        return self._timer.current_stage or "waiting"

    def record_cached(self, tokens: int) -> None:
        """Only the call that gives the request's first token counts."""
        if not self._last_token_at:
            self._usage.cached_tokens = tokens
            self._metrics.tokens.labels("cached").inc(tokens)
            self._span.set_attribute("gen_ai.usage.cache_read.input_tokens", tokens)

    def count_reasoning_token(self) -> None:
        self._usage.reasoning_tokens += 1

    def record_drafts(self, now: pb.DecodeResponse, before: pb.DecodeResponse) -> None:
        for name in ("accepted_prediction_tokens", "rejected_prediction_tokens"):
            if more := getattr(now, name) - getattr(before, name):
                setattr(self._usage, name, getattr(self._usage, name) + more)

    def record_retry(self) -> None:
        self._metrics.retries.labels(self._record.failed_stage).inc()
        self._record.failed_stage = "gateway"

    def record_failed_attempt(self) -> None:
        self._timer.write_off_attempt(max(self._last_token_at.values(), default=self._started))

    def record_admitted(self) -> None:
        self._bucket.spend(self._usage.prompt_tokens)
        self._record.is_admitted = True

    def record_prepared(self, prepared: PreparedRequest) -> None:
        self._adapter_digest = prepared.prompt.adapter.digest
        self._choices = len(prepared.samplings)
        self._usage.prompt_tokens = len(prepared.prompt.token_ids)
        self._metrics.tokens.labels("prompt").inc(self._usage.prompt_tokens)
        self._span.set_attribute("gen_ai.usage.input_tokens", self._usage.prompt_tokens)
        self._span.set_attribute("gen_ai.request.choice.count", self._choices)
        self._span.set_attributes(span_attributes(prepared.images))
        for name in SAMPLING_ATTRIBUTES if prepared.samplings[0].max_tokens else ():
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

    def _system_fingerprint(self) -> str:
        return adapted_fingerprint(self._fingerprint(self.model), self._adapter_digest)

    def _complete_first(self, response: pb.GenerateResponse) -> None:
        response.request_id = self._record.id
        response.system_fingerprint = self._system_fingerprint()
        seconds = time.perf_counter() - self._started
        self._metrics.first_token.observe(seconds)
        self._span.set_attribute("gen_ai.response.time_to_first_chunk", seconds)

    def _complete_last(self, response: pb.GenerateResponse) -> None:
        response.request_id = self._record.id
        response.system_fingerprint = self._system_fingerprint()
        usage = self._usage  # decode may have gone on past a stop string
        usage.accepted_prediction_tokens = min(
            usage.accepted_prediction_tokens, usage.completion_tokens
        )
        response.usage.CopyFrom(usage)
        response.timings.CopyFrom(pb.Timings(**self._timer.seconds()))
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
        self._bucket.spend(count)
        self._metrics.completion_tokens.inc(count)


def total_usage(usages: Iterable[pb.Usage]) -> pb.Usage:
    totals: Counter[str] = Counter()
    for usage in usages:
        totals.update({each.name: count for each, count in usage.ListFields()})
    return pb.Usage(**totals)
