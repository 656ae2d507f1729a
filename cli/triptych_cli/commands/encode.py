"""`triptych encode` saves the embeddings of an image, a video or audio to a file."""

from pathlib import Path
from typing import Annotated

import typer

from triptych_cli.commands import question as options
from triptych_cli.connection import Connection
from triptych_cli.file_kinds import timed_kind


def encode(
    connection: Connection,
    image: Annotated[str, typer.Argument(help="A file, a URL, or - for standard input.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .safetensors file to write.")],
    video: Annotated[
        bool, typer.Option("--video", help="It is a video, though its name does not say so.")
    ] = False,
    audio: Annotated[
        bool, typer.Option("--audio", help="It is audio, or a video whose audio is meant.")
    ] = False,
    detail: options.DetailOption = "auto",
    mm_processor_kwargs: options.ProcessorKwargs = "",
    model: options.Model = None,
) -> None:
    """Save the embeddings of an image, a video or audio, which can then stand in for it."""
    if video and audio:
        raise typer.BadParameter("give --video or --audio, not both")
    if output.exists() and Path(image).exists() and output.samefile(image):
        raise typer.BadParameter("it would overwrite its source", param_hint="--output")
    processor_options = options.read_processor_kwargs(mm_processor_kwargs)
    source = options.read_source(image)
    with connection.open() as client:
        if audio or (not video and timed_kind(image) == "audio"):
            content = client.embed_audio(source, model)
        elif video or timed_kind(image) == "video":
            content = client.embed_video(source, processor_options, model)
        else:
            content = client.embed(source, detail, processor_options, model)
    try:
        output.write_bytes(content)
    except OSError as error:
        raise typer.BadParameter(f"{output}: {error.strerror}", param_hint="--output") from None
