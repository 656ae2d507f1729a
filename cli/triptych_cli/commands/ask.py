"""`triptych ask` asks one question and streams the answer."""

import json
import sys
from typing import Annotated

import typer

from triptych.client import document, message
from triptych_cli.commands import question as options
from triptych_cli.connection import Connection
from triptych_cli.printing import print_answer, print_timings


def ask(
    connection: Connection,
    question: Annotated[str, typer.Argument(help="What to ask; - for standard input.")] = "-",
    image: options.Images = None,
    file: options.Files = None,
    video: options.Videos = None,
    audio: options.Audios = None,
    pages: options.Pages = "",
    text_layer: options.TextLayer = False,
    detail: options.DetailOption = "auto",
    mm_processor_kwargs: options.ProcessorKwargs = "",
    skip_special_tokens: options.SkipSpecialTokens = True,
    model: options.Model = None,
    system: options.System = None,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = 0,
    seed: options.Seed = None,
    timings: Annotated[bool, typer.Option("--timings", help="Show each stage's time.")] = False,
) -> None:
    """Ask a running gateway a question, and stream the answer."""
    sources = [source for given in (image, file, video, audio) for source in given or ()]
    if [question, *sources].count("-") > 1:
        raise typer.BadParameter("standard input can hold the question or one file, not more")
    if pages and not file:
        raise typer.BadParameter(
            "it chooses from a --file, and there is none", param_hint="--pages"
        )
    processor_options = options.read_processor_kwargs(mm_processor_kwargs)
    files = [
        document(options.read_source(source), pages, text_layer=text_layer) for source in file or ()
    ]
    images, videos, audios = map(options.read_sources, (image, video, audio))
    messages = [message("system", system)] if system else []
    text = _read_question() if question == "-" else question
    messages.append(message("user", text, images, detail, files, videos, audios))
    with connection.open() as client:
        stream = client.stream(
            messages,
            model=model,
            max_tokens=max_tokens,
            temperature=temperature,
            seed=seed,
            mm_processor_kwargs=processor_options,
            skip_special_tokens=skip_special_tokens,
        )
        answer = print_answer(stream)
    if timings:
        print_timings(answer)


def _read_question() -> str:
    data = b"" if sys.stdin.isatty() else sys.stdin.buffer.read()
    try:
        question = data.decode(json.detect_encoding(data)).replace("\r\n", "\n").strip()
    except UnicodeError:
        raise typer.BadParameter("standard input is not text; for an image, use -i -") from None
    if not question:
        raise typer.BadParameter("give a question, as an argument or on standard input")
    return question
