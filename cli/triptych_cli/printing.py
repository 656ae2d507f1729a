"""Shows answers in a terminal."""

import sys
from collections.abc import Iterable

from triptych import v1 as pb
from triptych.client import Answer
from triptych.errors import TriptychError


def print_answer(responses: Iterable[pb.GenerateResponse]) -> Answer:
    """Print an answer as it streams in, with any reasoning on standard error, and return it."""
    seen = []
    begun = is_reasoning = False
    try:
        for response in responses:
            seen.append(response)
            text = response.text if begun else response.text.lstrip()
            is_reasoning = is_reasoning or bool(response.reasoning)
            ends_reasoning = is_reasoning and bool(text or response.finish_reason)
            print(response.reasoning, end="\n" * ends_reasoning, file=sys.stderr, flush=True)
            is_reasoning &= not ends_reasoning
            begun = begun or bool(text)
            print(text, end="", flush=True)
    finally:
        if begun:
            print()
    return Answer.join(seen)


def print_timings(answer: Answer) -> None:
    """Draw a bar for each stage's waiting and work, on standard error."""
    timings, usage = answer.timings, answer.usage
    stages = [
        ("prepare", timings.prepare_seconds, 0.0, ""),
        ("workers", 0.0, timings.worker_wait_seconds, ""),
        ("encode", timings.encode_seconds, timings.encode_wait_seconds, ""),
        (
            "prefill",
            timings.prefill_seconds,
            timings.prefill_wait_seconds,
            f"{usage.prompt_tokens} tokens, {usage.cached_tokens} cached",
        ),
        (
            "decode",
            timings.decode_seconds,
            timings.decode_wait_seconds,
            f"{usage.completion_tokens - 1} tokens",
        ),
    ]
    scale = 30 / max(work + wait for _, work, wait, _ in stages)
    print(f"\n{'work':>17}{'wait':>9}", file=sys.stderr)
    for name, work, wait, note in stages:
        bar = "." * round(scale * wait) + "#" * round(scale * work)
        print(f"{name:8}{work:7.2f} s{wait:7.2f} s  {bar} {note}".rstrip(), file=sys.stderr)


def with_request_id(error: Exception) -> str:
    """The message, and what the server's operator needs to find the request."""
    request_id = error.request_id if isinstance(error, TriptychError) else ""
    return f"{error} (request {request_id})" if request_id else str(error)
