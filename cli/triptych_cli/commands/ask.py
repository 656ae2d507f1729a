"""`triptych ask` asks one question and streams the answer."""

import json
import sys
from typing import Annotated

import typer

from triptych.client import message
from triptych_cli.commands import question as options
from triptych_cli.connection import Connection
from triptych_cli.printing import print_answer, print_timings


def ask(
    connection: Connection,
    question: Annotated[str, typer.Argument(help="What to ask; - for standard input.")] = "-",
    image: options.Images = None,
    detail: options.DetailOption = "auto",
    system: options.System = None,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = 0,
    seed: options.Seed = None,
    timings: Annotated[bool, typer.Option("--timings", help="Show each stage's time.")] = False,
) -> None:
    """Ask a running gateway a question, and stream the answer."""
    if [question, *(image or ())].count("-") > 1:
        raise typer.BadParameter("standard input can hold the question or one image, not more")
    images = [options.read_image(source) for source in image or ()]
    messages = [message("system", system)] if system else []
    text = _read_question() if question == "-" else question
    messages.append(message("user", text, images, detail))
    with connection.open() as client:
        answer = print_answer(
            client.stream(messages, max_tokens=max_tokens, temperature=temperature, seed=seed)
        )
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
