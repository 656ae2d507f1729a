"""The options and inputs that `ask`, `chat` and `encode` share."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from triptych.client.conversation import Detail, is_url
from triptych.errors import InvalidRequest
from triptych.protocol.processor_options import load_processor_kwargs, read_processor_options

Images = Annotated[
    list[str] | None,
    typer.Option(
        "--image",
        "-i",
        help="An image or embeddings: a file, a URL, or - for standard input. May be repeated.",
    ),
]
Files = Annotated[
    list[str] | None,
    typer.Option(
        "--file",
        "-f",
        help="A PDF or a TIFF: a file, a URL, or - for standard input. May be repeated.",
    ),
]
Videos = Annotated[
    list[str] | None,
    typer.Option(
        "--video",
        help="A video or its embeddings: a file, a URL, or - for standard input. May be repeated.",
    ),
]
Audios = Annotated[
    list[str] | None,
    typer.Option(
        "--audio",
        help="Audio or its embeddings: a file, a URL, or - for standard input. May be repeated.",
    ),
]
Pages = Annotated[
    str, typer.Option(help="The pages to read of each document, such as 2-3 or 1,5-.")
]
TextLayer = Annotated[
    bool,
    typer.Option("--text-layer", help="Give the model each PDF page's text beside its pixels."),
]
ProcessorKwargs = Annotated[
    str, typer.Option(help='Options of the model\'s processor, as JSON: {"max_pixels": 1000000}.')
]
SkipSpecialTokens = Annotated[
    bool,
    typer.Option(help="Leave control tokens out of the answer. Markup, such as DocTags, stays."),
]
DetailOption = Annotated[
    Detail,
    typer.Option(help="low reads each image as one tile, high in full, auto as the gateway says."),
]
Model = Annotated[
    str | None, typer.Option(help="An adapter that the gateway serves, in place of its base model.")
]
System = Annotated[str | None, typer.Option(help="A system message.")]
MaxTokens = Annotated[int | None, typer.Option(max=2**31 - 1, min=1, help="The longest answer.")]
Temperature = Annotated[float, typer.Option(help="0 is greedy.")]
Seed = Annotated[
    int | None, typer.Option(min=-(2**63), max=2**63 - 1, help="Fixes the random draws.")
]


def read_processor_kwargs(text: str) -> dict[str, Any]:
    try:
        options = load_processor_kwargs(text)
        read_processor_options(options)  # so that a bad one is blamed on the flag
    except InvalidRequest as error:
        raise typer.BadParameter(str(error), param_hint="--mm-processor-kwargs") from None
    return options


def read_sources(sources: list[str] | None) -> list[bytes | str]:
    return [read_source(source) for source in sources or ()]


def read_source(source: str) -> bytes | str:
    """A file's bytes, or a URL for the gateway to fetch."""
    if source == "-":
        return sys.stdin.buffer.read()
    if is_url(source):
        return source
    try:
        return Path(source).expanduser().read_bytes()
    except OSError as error:
        raise typer.BadParameter(f"{source}: {error.strerror}", param_hint="the file") from None
