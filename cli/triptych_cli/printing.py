"""Shows answers in a terminal."""

import sys
from collections.abc import Iterable

from triptych import v1 as pb
from triptych.client import Answer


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
    """Draw a bar for each stage's time, on standard error."""
    timings, usage = answer.timings, answer.usage
    stages = [
        ("prepare", timings.prepare_seconds, ""),
        ("encode", timings.encode_seconds, ""),
        (
            "prefill",
            timings.prefill_seconds,
            f"{usage.prompt_tokens} tokens, {usage.cached_tokens} cached",
        ),
        ("decode", timings.decode_seconds, f"{usage.completion_tokens - 1} tokens"),
    ]
    longest = max(seconds for _, seconds, _ in stages)
    print(file=sys.stderr)
    for name, seconds, note in stages:
        bar = "#" * round(30 * seconds / longest)
        print(f"{name:8}{seconds:7.2f} s  {bar} {note}".rstrip(), file=sys.stderr)
