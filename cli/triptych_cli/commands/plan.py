"""`triptych plan` says how many workers a traffic needs."""

import asyncio
import json
import math
import re
import sys
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from triptych.settings import DEFAULT_MAX_PIXELS
from triptych_cli.commands import question as options
from triptych_cli.connection import Connection

if TYPE_CHECKING:
    from triptych_cli.planning.planner import Planner

MOST_PROMPT_TOKENS = 10_000_000


def _positive(value: float) -> float:
    if not 0 < value < math.inf:
        raise typer.BadParameter("it must be a number above 0")
    return value


def plan(
    connection: Connection,
    rate: Annotated[float, typer.Option(callback=_positive, help="Requests a second.")],
    images: Annotated[int, typer.Option(min=0, max=1000, help="Images in each request.")] = 1,
    image_size: Annotated[str, typer.Option(help="Each image's WIDTHxHEIGHT.")] = "1280x720",
    detail: options.DetailOption = "auto",
    prompt_tokens: Annotated[
        int, typer.Option(min=1, max=MOST_PROMPT_TOKENS, help="Tokens of text in each prompt.")
    ] = 128,
    output_tokens: Annotated[int, typer.Option(min=1, help="Tokens in each answer.")] = 128,
    token_target: Annotated[
        float, typer.Option(callback=_positive, help="The most seconds between two tokens.")
    ] = 0.1,
    utilisation: Annotated[
        float, typer.Option(max=1, callback=_positive, help="How full to run each worker.")
    ] = 0.7,
    seconds: Annotated[
        float, typer.Option(callback=_positive, help="About how long to measure each stage.")
    ] = 15,
    check: Annotated[
        bool, typer.Option("--check", help="Also run the traffic, to test the prediction.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Measure a running stack at full load, and say how many workers a traffic needs."""
    from triptych_cli.planning.planner import Planner
    from triptych_cli.planning.traffic import Traffic

    traffic = Traffic(rate, images, _parse_size(image_size), detail, prompt_tokens, output_tokens)
    say = partial(print, file=sys.stderr)
    planner = Planner(traffic, utilisation, token_target, seconds, check, say)
    document = asyncio.run(_run(planner, connection))
    if as_json:
        print(json.dumps(document, indent=2))
    else:
        _print_plan(document)


def _parse_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,6})\s*[xX\N{MULTIPLICATION SIGN}]\s*(\d{1,6})\s*", text)
    if not match or not 0 < int(match[1]) * int(match[2]) <= DEFAULT_MAX_PIXELS:
        problem = f"give one like 1280x720, of at most {DEFAULT_MAX_PIXELS} pixels"
        raise typer.BadParameter(problem, param_hint="--image-size")
    return int(match[1]), int(match[2])


async def _run(planner: "Planner", connection: Connection) -> dict[str, Any]:
    async with connection.open_async() as client:
        return await planner.plan(client)


def _print_plan(document: dict[str, Any]) -> None:
    running = document["running"]
    table = Table("stage", "seconds a request", "running", "needed", box=None, pad_edge=False)
    for stage, seconds in document["seconds_per_request"].items():
        table.add_row(stage, f"{seconds:.3g}", str(running[stage]), str(document[stage]))
    console = Console(highlight=False, markup=False, soft_wrap=True)
    console.print(
        f"{document['model']}, at {document['rate']:g} requests a second "
        f"of {document['prompt_tokens']} prompt tokens:\n"
    )
    console.print(table)
    console.print(
        f"\nWith a device each, those workers are full at {document['most_rate']:.3g} requests a "
        f"second.\nThe running stack is full at {running['predicted_rate']:.3g}."
    )
    if running["measured_rate"]:
        console.print(f"Under the traffic itself, it served {running['measured_rate']:.3g}.")
    console.print(document["advice"])
    for warning in document["warnings"]:
        console.print(f"Note: {warning}")
