"""`triptych ask`."""

import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from triptych import v1 as pb
from triptych.client import DEFAULT_ADDRESS, Detail, message
from triptych_cli.gateway_option import GatewayOption, connect


def ask(
    question: Annotated[str, typer.Argument(help="What to ask.")],
    image: Annotated[
        list[str] | None, typer.Option("--image", "-i", help="An image file. May be repeated.")
    ] = None,
    detail: Annotated[Detail, typer.Option(help="low reads each image as one tile.")] = "auto",
    max_tokens: Annotated[
        int | None, typer.Option(max=2**31 - 1, min=1, help="The longest answer.")
    ] = None,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0,
    seed: Annotated[
        int | None, typer.Option(min=-(2**63), max=2**63 - 1, help="Fixes the random draws.")
    ] = None,
    timings: Annotated[bool, typer.Option("--timings", help="Show each stage's time.")] = False,
    gateway: GatewayOption = DEFAULT_ADDRESS,
) -> None:
    """Ask a running gateway a question, and stream the answer."""
    try:
        turn = message("user", question, image or (), detail)
    except OSError as error:
        reason = f"{error.filename}: {error.strerror}"
        raise typer.BadParameter(reason, param_hint="--image") from None
    with connect(gateway) as client:
        last = print_answer(
            client.stream([turn], max_tokens=max_tokens, temperature=temperature, seed=seed)
        )
    if timings:
        print_timings(last)


def print_answer(responses: Iterable[pb.GenerateResponse]) -> pb.GenerateResponse:
    """Returns the last message."""
    response, begun = pb.GenerateResponse(), False
    try:
        for response in responses:
            text = response.text if begun else response.text.lstrip()
            begun = begun or bool(text)
            print(text, end="", flush=True)
    finally:
        if begun:
            print()
    return response


def print_timings(last: pb.GenerateResponse) -> None:
    timings, usage = last.timings, last.usage
    stages = [
        ("prepare", timings.prepare_seconds, ""),
        ("encode", timings.encode_seconds, ""),
        ("prefill", timings.prefill_seconds, f"{usage.prompt_tokens} tokens"),
        ("decode", timings.decode_seconds, f"{usage.completion_tokens - 1} tokens"),
    ]
    longest = max(seconds for _, seconds, _ in stages)
    print(file=sys.stderr)
    for name, seconds, note in stages:
        bar = "#" * round(30 * seconds / longest)
        print(f"{name:8}{seconds:7.2f} s  {bar} {note}".rstrip(), file=sys.stderr)
