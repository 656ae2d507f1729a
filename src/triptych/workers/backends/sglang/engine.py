"""One `sglang.Engine`, living inside our process and on our event loop."""

import asyncio
import logging
import secrets
import signal
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from http import HTTPStatus
from typing import Any

import psutil
import sglang
from sglang.srt.entrypoints.engine import Engine as StockEngine

from triptych.errors import InvalidRequest, StartupError, TriptychError, Unavailable
from triptych.runner.sampling.transcript import Token
from triptych.workers.backends.interface import GenerationJob
from triptych.workers.backends.sglang.children import run_detokenizer, run_scheduler
from triptych.workers.backends.sglang.sampler import LOGPROBS, generation_options
from triptych.workers.watchdog import Activity

CLEAR_SECONDS = 5


class _PatchedEngine(StockEngine):  # type: ignore[misc]
    run_scheduler_process_func = staticmethod(run_scheduler)
    run_detokenizer_process_func = staticmethod(run_detokenizer)

    def longest_sequence(self) -> int:
        options = self.server_args
        # Past this SGLang shortens an answer without saying so.
        longest: int = self.tokenizer_manager.max_req_input_len - 2 * (options.page_size - 1)
        if options.disaggregation_mode == "decode":
            # A longer one would wait for ever for its spare room, and so would all behind it.
            pool = self._scheduler_init_result.scheduler_infos[0]["max_total_num_tokens"]
            spare = options.num_reserved_decode_tokens
            longest = min(longest, (pool - spare) // options.page_size * options.page_size)
        return longest


class SglangEngine:
    """Create it on the main thread: its processes end with the thread that started them."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._died = asyncio.Event()
        try:
            with _keeping_our_logging():
                self._engine = _PatchedEngine(**arguments)
        except Exception as error:  # SGLang raises many kinds for an option that it dislikes
            raise StartupError(f"SGLang {sglang.__version__} cannot start: {error}") from error
        # It installs signal handlers here. Left to the first request, they would replace ours.
        self._engine.tokenizer_manager.auto_create_handle_loop()
        # SGLang reports a dead child with SIGQUIT.
        asyncio.get_running_loop().add_signal_handler(signal.SIGQUIT, self._died.set)
        self.page_size: int = self._engine.server_args.page_size
        self.context_tokens = self._engine.longest_sequence()

    def loads(self) -> list[Any]:
        """What each data-parallel scheduler last said of itself."""
        return list(self._engine.tokenizer_manager.load_snapshot_reader.read_all())

    def activity(self) -> Activity | None:
        """SGLang times its own steps, so this only finds processes that do not run."""
        with suppress(psutil.Error):
            children = psutil.Process().children(recursive=True)
            if any(child.status() == psutil.STATUS_STOPPED for child in children):
                return Activity("stopped", 0)
        return None

    async def clear_cache(self) -> None:
        if not (await self._engine.tokenizer_manager.flush_cache(timeout_s=CLEAR_SECONDS)).success:
            raise Unavailable(
                "SGLang clears its cache only when idle, and has requests in progress"
            )

    async def watch(self) -> None:
        await self._died.wait()
        raise RuntimeError("a process of the SGLang engine has died")

    async def generate(
        self, job: GenerationJob, **inputs: Any
    ) -> AsyncGenerator[tuple[list[Token], int]]:
        """Yields new tokens and the count of cached ones. Closing it aborts the request."""
        transcript = job.transcript
        outputs = await self._engine.async_generate(
            rid=secrets.token_hex(16),  # of one length, because aborts match by prefix
            input_ids=list(transcript.token_ids),
            stream=True,
            **generation_options(job, self._engine.server_args.model_path),
            **inputs,
        )
        given = len(transcript)
        async with aclosing(outputs):
            async for output in outputs:
                _check(output["meta_info"]["finish_reason"])
                token_ids, entries = output["output_ids"], output["meta_info"].get(LOGPROBS, [])
                logprobs = dict(filter(None, entries[max(0, len(transcript) - given - 1) :]))
                tokens = []
                while not transcript.finish and (at := len(transcript) - given) < len(token_ids):
                    tokens.append(transcript.append(token_ids[at], logprobs.get(at)))
                if tokens:
                    yield tokens, output["meta_info"].get("cached_tokens", 0)
                if transcript.finish:
                    return
        raise TriptychError(f"SGLang ended the answer after {transcript.generated} tokens")


def _check(finish_reason: dict[str, Any] | None) -> None:
    if finish_reason and finish_reason["type"] == "abort":
        message = f"SGLang aborted the request: {finish_reason.get('message')}"
        if finish_reason.get("status_code") == HTTPStatus.BAD_REQUEST:
            raise InvalidRequest(message)
        raise Unavailable(message) if "transfer" in message.lower() else TriptychError(message)


@contextmanager
def _keeping_our_logging() -> Iterator[None]:
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    try:
        yield
    finally:
        root.handlers = handlers
        root.setLevel(level)
