"""`triptych chat` holds a conversation in the terminal."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress

import typer

from triptych.client import message
from triptych.errors import TriptychError
from triptych_cli.commands import question as options
from triptych_cli.connection import Connection
from triptych_cli.printing import print_answer, with_request_id

HELP = (
    "/image, /video or /audio FILE_OR_URL adds it to your next message. "
    "/reset starts again. /quit leaves."
)
LEFT_OUT = "That message is left out of the conversation."


def chat(
    connection: Connection,
    image: options.Images = None,
    video: options.Videos = None,
    audio: options.Audios = None,
    detail: options.DetailOption = "auto",
    mm_processor_kwargs: options.ProcessorKwargs = "",
    model: options.Model = None,
    system: options.System = None,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = 0,
    seed: options.Seed = None,
) -> None:
    """Hold a conversation with a running gateway. Ctrl-C stops an answer."""
    processor_options = options.read_processor_kwargs(mm_processor_kwargs)
    images, videos, audios = map(options.read_sources, (image, video, audio))
    waiting = {"/image": images, "/video": videos, "/audio": audios}  # for the next message
    opening = [message("system", system)] if system else []
    history = opening
    with connection.open() as client:
        default = client.status().model
        _tell(f"{model or default}. {HELP}")
        for line in _lines():
            try:
                match line.split(maxsplit=1):
                    case ["/quit" | "/exit"]:
                        return
                    case ["/reset"]:
                        history = opening
                        _clear(waiting.values())
                    case [command, source] if command in waiting:
                        waiting[command].append(options.read_source(source.strip("'\"")))
                    case [command] if command.startswith("/"):
                        _tell(HELP)
                    case [_, *_]:
                        turn = message("user", line, images, detail, videos=videos, audios=audios)
                        asked = [*history, turn]
                        _clear(waiting.values())
                        stream = client.stream(
                            asked,
                            model=model,
                            max_tokens=max_tokens,
                            temperature=temperature,
                            seed=seed,
                            mm_processor_kwargs=processor_options,
                        )
                        with closing(stream):
                            answer = print_answer(stream)
                        history = [*asked, message("assistant", answer.text.strip())]
            except (TriptychError, typer.BadParameter) as error:
                _tell(f"error: {with_request_id(error)}. {LEFT_OUT}")
            except KeyboardInterrupt:
                _tell(f"Stopped. {LEFT_OUT}")


def _clear(lists: Iterable[list[bytes | str]]) -> None:
    for sources in lists:
        sources.clear()


def _lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` editing and history)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            yield input("> " if sys.stdin.isatty() else "").strip()


def _tell(text: str) -> None:
    print(text, file=sys.stderr)
