"""`triptych encode` saves an image's embeddings to a file."""

from pathlib import Path
from typing import Annotated

import typer

from triptych_cli.commands import question as options
from triptych_cli.connection import Connection


def encode(
    connection: Connection,
    image: Annotated[str, typer.Argument(help="A file, a URL, or - for standard input.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .safetensors file to write.")],
    detail: options.DetailOption = "auto",
    mm_processor_kwargs: options.ProcessorKwargs = "",
) -> None:
    """Save an image's embeddings, which can then stand in for it."""
    if output.exists() and Path(image).exists() and output.samefile(image):
        raise typer.BadParameter("it would overwrite the image", param_hint="--output")
    processor_options = options.read_processor_kwargs(mm_processor_kwargs)
    with connection.open() as client:
        content = client.embed(options.read_source(image), detail, processor_options)
    try:
        output.write_bytes(content)
    except OSError as error:
        raise typer.BadParameter(f"{output}: {error.strerror}", param_hint="--output") from None
