"""The options and inputs that `ask`, `chat` and `encode` share."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from triptych.client.conversation import Detail, is_url

Images = Annotated[
    list[str] | None,
    typer.Option(
        "--image",
        "-i",
        help="An image or embeddings: a file, a URL, or - for standard input. May be repeated.",
    ),
]
DetailOption = Annotated[
    Detail,
    typer.Option(help="low reads each image as one tile, high in full, auto as the gateway says."),
]
System = Annotated[str | None, typer.Option(help="A system message.")]
MaxTokens = Annotated[int | None, typer.Option(max=2**31 - 1, min=1, help="The longest answer.")]
Temperature = Annotated[float, typer.Option(help="0 is greedy.")]
Seed = Annotated[
    int | None, typer.Option(min=-(2**63), max=2**63 - 1, help="Fixes the random draws.")
]


def read_image(source: str) -> bytes | str:
    """A file's bytes, or a URL for the gateway to fetch."""
    if source == "-":
        return sys.stdin.buffer.read()
    if is_url(source):
        return source
    try:
        return Path(source).expanduser().read_bytes()
    except OSError as error:
        raise typer.BadParameter(f"{source}: {error.strerror}", param_hint="the image") from None
