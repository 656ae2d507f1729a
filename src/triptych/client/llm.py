"""A stack that a script or a notebook starts for itself."""

import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from typing import Any, Self, TypeVar, Unpack

from triptych import v1 as pb
from triptych.client.clients import Client
from triptych.client.conversation import Answer, Options, read_message
from triptych.client.retrieval import EmbeddingOptions, Input, ScoreOptions
from triptych.errors import Overloaded, StartupError

IN_FLIGHT = 256  # a full batch
Item = TypeVar("Item")
Result = TypeVar("Result")
Chat = str | Sequence[pb.Message | Mapping[str, Any]]  # a mapping is a message as OpenAI has it


class PartlyFailed(Exception):
    """Some of a list failed. `results` has each one's result or its error, in order."""

    def __init__(self, results: list[Any]) -> None:
        failed = [at for at, each in enumerate(results) if isinstance(each, Exception)]
        super().__init__(
            f"{len(failed)} of {len(results)} failed, and this error's `results` has the others. "
            f"The first was at index {failed[0]}: {results[failed[0]]}"
        )
        self.results = results


class LLM:
    """A stack on this machine, which lasts until it is closed or this process ends.

    The keyword arguments are the flags of `triptych up`, such as `max_model_len=4096`.
    """

    def __init__(self, model: str | os.PathLike[str], **flags: Any) -> None:
        settings = {"model": model, "http_port": 0, "grpc_port": 0, "drain_seconds": 0} | flags
        # In a session of its own, so that interrupting one cell of a notebook does not end it.
        stack = subprocess.Popen(
            [sys.executable, "-P", "-m", "triptych_cli.owned", str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self._stop = weakref.finalize(self, _stop, stack, os.getpid())
        assert stack.stdin
        assert stack.stdout
        try:
            with stack.stdin, stack.stdout:
                stack.stdin.write(json.dumps(settings, default=os.fspath).encode())
                stack.stdin.close()
                reply = json.loads(stack.stdout.readline() or '{"error": "it ended as it started"}')
            if "error" in reply:
                raise StartupError(f"the stack cannot start: {reply['error']}")
        except BaseException:
            self._stop()
            raise
        self.url: str = reply["url"]  # of its HTTP API
        self.client = Client(reply["address"], api_key=reply["api_key"])

    def chat(
        self, conversations: Iterable[Chat], progress: bool = True, **options: Unpack[Options]
    ) -> list[Answer]:
        """The answer to each, in order. Raises `PartlyFailed` once all of them have ended."""

        def answer(chat: Chat) -> Answer:
            turns = chat if isinstance(chat, str) else list(map(read_message, chat))
            return self.client.generate(turns, **options)

        items = _as_list(conversations)
        if items and isinstance(items[0], Mapping | pb.Message):
            raise TypeError("give a list of conversations, each a text or a list of messages")
        return _each(answer, items, "Answering" if progress else "")

    def embed(
        self, inputs: Iterable[Input], progress: bool = True, **options: Unpack[EmbeddingOptions]
    ) -> list[list[float]]:
        """The vector of each, likewise."""

        def vector(item: Input) -> list[float]:
            return self.client.embeddings([item], **options)[0]

        return _each(vector, _as_list(inputs), "Embedding" if progress else "")

    def score(
        self,
        query: Input,
        documents: Iterable[Input],
        progress: bool = True,
        **options: Unpack[ScoreOptions],
    ) -> list[float]:
        """How well each matches the query, likewise."""

        def match(document: Input) -> float:
            return self.client.score(query, [document], **options)[0]

        return _each(match, _as_list(documents), "Scoring" if progress else "")

    def close(self) -> None:
        """Returns once all of its processes have ended."""
        self.client.close()
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _as_list(items: Iterable[Item]) -> list[Item]:
    if isinstance(items, str):
        raise TypeError("give a list, and not one text")
    return list(items)


def _each(work: Callable[[Item], Result], items: list[Item], title: str) -> list[Result]:
    from rich.console import Console
    from rich.progress import track

    has_ended = threading.Event()

    def patiently(item: Item) -> Result:
        while True:
            try:
                return work(item)
            except Overloaded as error:
                if has_ended.wait(error.retry_after_seconds):
                    raise

    threads = ThreadPoolExecutor(IN_FLIGHT)
    try:
        futures = [threads.submit(patiently, each) for each in items]
        bar = {"total": len(items), "console": Console(stderr=True), "disable": not title}
        for _ in track(as_completed(futures), title, **bar):  # type: ignore[arg-type]
            pass
    finally:
        has_ended.set()
        threads.shutdown(wait=False, cancel_futures=True)
    if any(each.exception() for each in futures):
        raise PartlyFailed([each.exception() or each.result() for each in futures])
    return [each.result() for each in futures]


def _stop(stack: "subprocess.Popen[bytes]", owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        with suppress(ProcessLookupError):
            stack.send_signal(signal.SIGTERM)
        stack.wait()
