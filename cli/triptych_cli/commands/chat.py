"""`triptych chat` holds a conversation in the terminal."""

import sys
from collections.abc import Iterator
from contextlib import closing, suppress

import typer

from triptych.client import message
from triptych.errors import TriptychError
from triptych_cli.commands import question as options
from triptych_cli.connection import Connection
from triptych_cli.printing import print_answer

HELP = "/image FILE_OR_URL adds an image to your next message. /reset starts again. /quit leaves."


def chat(
    connection: Connection,
    image: options.Images = None,
    detail: options.DetailOption = "auto",
    system: options.System = None,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = 0,
    seed: options.Seed = None,
) -> None:
    """Hold a conversation with a running gateway. Ctrl-C stops an answer."""
    images = [options.read_source(source) for source in image or ()]
    opening = [message("system", system)] if system else []
    history = opening
    with connection.open() as client:
        _tell(f"{client.status().model}. {HELP}")
        for line in _lines():
            try:
                match line.split(maxsplit=1):
                    case ["/quit" | "/exit"]:
                        return
                    case ["/reset"]:
                        history = opening
                        images = []
                    case ["/image", source]:
                        images.append(options.read_source(source.strip("'\"")))
                    case [command] if command.startswith("/"):
                        _tell(HELP)
                    case [_, *_]:
                        asked = [*history, message("user", line, images, detail)]
                        images = []
                        stream = client.stream(
                            asked, max_tokens=max_tokens, temperature=temperature, seed=seed
                        )
                        with closing(stream):
                            answer = print_answer(stream)
                        history = [*asked, message("assistant", answer.text.strip())]
            except (TriptychError, typer.BadParameter) as error:
                _tell(f"error: {error}. That message is left out of the conversation.")
            except KeyboardInterrupt:
                _tell("Stopped. That message is left out of the conversation.")


def _lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` editing and history)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            yield input("> " if sys.stdin.isatty() else "").strip()


def _tell(text: str) -> None:
    print(text, file=sys.stderr)
