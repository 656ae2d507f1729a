"""Traces, metrics and logs of four real processes."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from opentelemetry import trace
from prometheus_client.parser import text_string_to_metric_families

from tests.support.otlp import read_spans
from tests.support.pictures import data_url, photo
from tests.support.processes import run, wait_until
from triptych import Client
from triptych.settings import DEFAULT_MODEL

SECRET = "my password is swordfish, and nobody but this model may ever learn of it"
CALLER = "00000000000000aa"
SPANS = {
    "gateway": {"load images", "expand prompt", "encode", "prefill", "decode"},
    "encoder": {"load images", "queue", "run encoder", "triptych.v1.TransferService/Transfer"},
    "prefill": {"queue", "transfer embeddings", "run prefill"},
    "decode": {"queue", "transfer kv", "run decode"},
}


def over_http(up, trace_id, **options):
    image = {"type": "image_url", "image_url": {"url": data_url(photo()), "detail": "low"}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": SECRET}]}]
    return httpx.post(
        f"{up.url}/v1/chat/completions",
        json={
            "messages": messages,
            "max_tokens": 5,
            "min_tokens": 5,
            "stream": True,
            "cache_salt": trace_id,
        }
        | options,
        headers={"traceparent": f"00-{trace_id}-{CALLER}-01"},
        timeout=120,
    )


def over_grpc(up, trace_id):
    sampled = trace.TraceFlags(trace.TraceFlags.SAMPLED)
    caller = trace.NonRecordingSpan(trace.SpanContext(int(trace_id, 16), 0xAA, False, sampled))
    with trace.use_span(caller), Client(up.address) as client:
        client.generate(
            SECRET, images=[photo()], detail="low", max_tokens=5, min_tokens=5, cache_salt=trace_id
        )


@pytest.fixture(scope="module")
def traces(smolvlm):
    """One request on each front, at the same time."""
    ids = {"http": secrets.token_hex(16), "grpc": secrets.token_hex(16)}
    with ThreadPoolExecutor() as pool:
        other = pool.submit(over_grpc, smolvlm, ids["grpc"])
        assert over_http(smolvlm, ids["http"]).status_code == 200
        other.result()
    return ids


@pytest.mark.parametrize("front", ["http", "grpc"])
def test_one_trace_crosses_all_four_services(smolvlm, traces, front):
    def whole_trace():
        spans = read_spans(smolvlm.spans, traces[front])
        found = {(each["service"], each["name"]) for each in spans}
        wanted = {(f"triptych-{role}", name) for role in SPANS for name in SPANS[role]}
        orphans = {each["parent"] for each in spans} - {each["id"] for each in spans}
        return found >= wanted and orphans == {CALLER} and spans

    by_name = {each["name"]: each["attributes"] for each in wait_until(whole_trace, seconds=30)}
    chat = by_name[f"chat {DEFAULT_MODEL}"]
    assert chat["gen_ai.operation.name"] == "chat"
    assert (chat["triptych.images"], chat["triptych.videos"]) == ("1", "0")
    assert chat["gen_ai.request.max_tokens"] == chat["gen_ai.usage.output_tokens"] == "5"
    assert chat["gen_ai.response.finish_reasons"] == {"values": [{"stringValue": "length"}]}
    assert by_name["transfer embeddings"]["triptych.transfer.bytes"] == str(64 * 576 * 4)
    assert by_name["run prefill"]["triptych.cached_tokens"] == "0"
    assert by_name["transfer kv"]["triptych.transfer.transport"] in ("cma", "tcp")
    ids = f"request_id={chat['gen_ai.response.id']} trace_id={traces[front]}"
    logged = {line.split()[2] for line in smolvlm.log.read_text().splitlines() if ids in line}
    assert logged == SPANS.keys()


def test_a_cached_request_has_no_span_but_decodes(smolvlm, traces):
    trace_id = secrets.token_hex(16)
    over_http(smolvlm, trace_id, cache_salt=traces["http"])
    wanted = {"run decode", f"chat {DEFAULT_MODEL}"}
    wait_until(lambda: wanted <= {each["name"] for each in read_spans(smolvlm.spans, trace_id)})
    spans = {each["name"]: each["attributes"] for each in read_spans(smolvlm.spans, trace_id)}
    assert not spans.keys() & {"encode", "prefill", "transfer embeddings", "transfer kv"}
    assert int(spans["run decode"]["triptych.cached_tokens"]) >= 80


def test_a_failure_is_marked_and_nothing_quotes_the_input(smolvlm, traces):
    trace_id = secrets.token_hex(16)
    assert over_http(smolvlm, trace_id, model=SECRET).status_code == 404
    wait_until(lambda: any(each["failed"] for each in read_spans(smolvlm.spans, trace_id)))
    everything = smolvlm.spans.read_text() + smolvlm.log.read_text()
    assert "swordfish" not in everything
    assert "iVBOR" not in everything  # how a PNG starts in base64
    assert not any(poll in everything for poll in ("Describe", "/Status", "/health"))


def scrape(url):
    families = text_string_to_metric_families(httpx.get(url).text)
    return [sample for family in families for sample in family.samples]


def test_every_service_has_metrics(smolvlm, traces):
    [found] = httpx.get(f"{smolvlm.url}/metrics/targets").json()
    urls = [smolvlm.url, *(f"http://{target}" for target in found["targets"])]

    def totals(*wanted):
        samples = [sample for url in urls for sample in scrape(f"{url}/metrics")]
        return [
            sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())
            for name, labels in wanted
        ]

    increases = [
        ("triptych_time_to_first_token_seconds_count", {}, 1),
        ("triptych_inter_token_seconds_count", {}, 4),
        ("triptych_tokens_total", {"kind": "completion"}, 5),
        ("triptych_errors_total", {"stage": "prepare", "code": "INVALID_ARGUMENT"}, 1),
        ("triptych_tiles_encoded_total", {"stage": "encoder"}, 1),
        ("triptych_transfer_bytes_total", {"pool": "embeddings"}, 64 * 576 * 4),
        ("triptych_transfer_seconds_count", {"stage": "decode"}, 1),
        ("triptych_worker_requests_total", {"code": "OK"}, 3),
    ]
    wanted = [each[:2] for each in increases]
    before = totals(*wanted)
    over_http(smolvlm, secrets.token_hex(16))
    over_http(smolvlm, secrets.token_hex(16), temperature=-1)
    changes = [now - then for now, then in zip(totals(*wanted), before, strict=True)]
    assert changes == [each[2] for each in increases]
    for url in urls[1:]:
        names = {sample.name for sample in scrape(f"{url}/metrics")}
        assert {"triptych_waiting_requests", "triptych_leases", "triptych_pool_used_ratio"} <= names


def test_the_doctor(smolvlm):
    report = run("doctor", "--gateway", smolvlm.address)
    assert report.returncode == 0, report.stdout
    assert "plugins:" in report.stdout
    assert report.stdout.count("GB/s") == 2
    assert report.stdout.count("uses the native") == 3
