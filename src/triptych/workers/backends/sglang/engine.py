"""One `sglang.Engine`, living inside our process and on our event loop."""

import asyncio
import copy
import logging
import secrets
import signal
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from http import HTTPStatus
from typing import Any

import psutil
import sglang
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers import tokenizer_manager

from triptych.errors import InvalidRequest, StartupError, TriptychError, Unavailable
from triptych.models.checkpoint import Checkpoint
from triptych.runner.sampling.transcript import Token, Transcript
from triptych.settings import RunnerChoice
from triptych.telemetry.requests import current_request
from triptych.telemetry.work import WorkClock
from triptych.workers.backends.interface import GenerationJob
from triptych.workers.backends.sglang import sampler
from triptych.workers.backends.sglang.children import run_detokenizer, run_scheduler
from triptych.workers.backends.sglang.media import ReadyProcessor
from triptych.workers.backends.sglang.patches import wrap
from triptych.workers.backends.sglang.prompt_outputs import PROMPT_LOGPROBS, scored_tokens
from triptych.workers.watchdog import Activity

CLEAR_SECONDS = 5


class _PatchedEngine(Engine):  # type: ignore[misc]
    """SGLang's engine, with child processes that start from our own entry points."""

    run_detokenizer_process_func = staticmethod(run_detokenizer)

    def longest_sequence(self) -> int:
        options = self.server_args
        # Past this SGLang shortens an answer without saying so.
        longest: int = self.tokenizer_manager.max_req_input_len - 2 * (options.page_size - 1)
        if options.disaggregation_mode == "decode":
            # A longer one would wait for ever for its spare tokens, and so would all behind it.
            pool = self._scheduler_init_result.scheduler_infos[0]["max_total_num_tokens"]
            spare = options.num_reserved_decode_tokens
            longest = min(longest, (pool - spare) // options.page_size * options.page_size)
        return longest


class SglangEngine:
    """An adapter from SGLang's engine to our jobs, tokens and errors.

    Create it on the main thread, because its processes end with the thread that started them.
    """

    def __init__(self, checkpoint: Checkpoint, arguments: dict[str, Any]) -> None:
        self._died = asyncio.Event()
        runner: RunnerChoice = "pooling" if checkpoint.pooling else "generate"
        scheduler = partial(run_scheduler, checkpoint.name, checkpoint.commit, runner)
        _PatchedEngine.run_scheduler_process_func = staticmethod(scheduler)
        try:
            wrap(tokenizer_manager, "get_mm_processor", lambda *_, **__: ReadyProcessor())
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
        self.hands_off: bool = self._engine.server_args.disaggregation_mode != "null"
        self.preemptions = 0
        self._unanswered: list[WorkClock] = []  # of the prompts without a token, oldest first
        self._zero_points: dict[int, Any] = {}  # snapshots, by data-parallel rank

    def loads(self) -> list[Any]:
        """What each data-parallel scheduler last said of itself."""
        return [_since(self._zero_points.get(each.dp_rank), each) for each in self._snapshots()]

    def zero_counters(self) -> None:
        """Leave the work so far out of `loads`. SGLang cannot reset its own counters."""
        self._zero_points = {each.dp_rank: each for each in self._snapshots()}

    def _snapshots(self) -> list[Any]:
        return list(self._engine.tokenizer_manager.load_snapshot_reader.read_all())

    def activity(self) -> Activity | None:
        """The watchdog's probe.

        SGLang times its own steps, so this only finds stopped processes.
        """
        with suppress(psutil.Error):
            children = psutil.Process().children(recursive=True)
            if any(child.status() == psutil.STATUS_STOPPED for child in children):
                return Activity("stopped", 0)
        return None

    async def clear_cache(self) -> None:
        result = await self._engine.tokenizer_manager.flush_cache(timeout_s=CLEAR_SECONDS)
        if not result.success:
            raise Unavailable(
                "SGLang clears its cache only when idle, and has requests in progress"
            )

    async def load_adapter(self, name: str, folder: str) -> None:
        result = await self._engine.async_load_lora_adapter(name, folder)
        if not result.success:
            raise ValueError(f"SGLang refuses it: {result.error_message}")

    async def unload_adapter(self, name: str) -> None:
        await self._engine.async_unload_lora_adapter(name)

    async def watch(self) -> None:
        """Wait for one of the engine's processes to die, and then crash the worker."""
        await self._died.wait()
        raise RuntimeError("a process of the SGLang engine has died")

    async def generate(
        self, job: GenerationJob, prefill_address: str, made_up_tokens: int = 0, /, **inputs: Any
    ) -> AsyncGenerator[tuple[list[Token], int]]:
        """Yield the new tokens of each step, with the count of cached prompt tokens.

        Closing the stream aborts the request. On a decode worker, `prefill_address` is the
        rendezvous that a failed hand-off names as its peer. Elsewhere it is empty. The first
        `made_up_tokens` are not checked, since a pretended hand-off samples none.
        """
        transcript = job.transcript
        options = sampler.generation_options(job)
        if scores_prompt := job.scores_prompt and not prefill_address:
            options |= PROMPT_LOGPROBS | {"top_logprobs_num": job.sampling.prompt_logprobs}
        input_length, preemptions = len(transcript), 0
        async with aclosing(await self._start(job, options | inputs)) as outputs:
            output = await self._first_of(outputs)
            while output:
                meta_info = output["meta_info"]
                counted, preemptions = preemptions, meta_info.get("num_retractions", preemptions)
                self.preemptions += preemptions - counted
                received = len(transcript) - input_length
                finish_reason = meta_info["finish_reason"]
                if finish_reason and finish_reason["type"] == "abort":
                    # On either side, the first token comes only once the KV has been handed off.
                    in_handoff = self.hands_off and not received
                    raise _abort_error(finish_reason, in_handoff, prefill_address)
                if scores_prompt and not received:
                    job.prompt_tokens[:] = scored_tokens(job, meta_info)
                tokens, error = _append_new_tokens(transcript, output, received, made_up_tokens)
                if tokens:
                    yield tokens, meta_info.get("cached_tokens", 0)
                if error:
                    raise error
                if transcript.finish:
                    return
                output = await anext(outputs, None)
        raise TriptychError(f"SGLang ended the answer after {transcript.generated} tokens")

    async def read(self, job: GenerationJob, **inputs: Any) -> dict[str, Any]:
        """Have a prompt read and not answered, and return what SGLang says of it."""
        options = {"sampling_params": {"temperature": 0, "max_new_tokens": 0}}
        async with aclosing(await self._start(job, options | inputs)) as outputs:
            if not (output := await self._first_of(outputs)):
                raise TriptychError("SGLang said nothing of the prompt")
        meta_info: dict[str, Any] = output["meta_info"]
        if (finish_reason := meta_info["finish_reason"]) and finish_reason["type"] == "abort":
            raise _abort_error(finish_reason, in_handoff=False, prefill_address="")
        return meta_info

    async def _start(self, job: GenerationJob, options: dict[str, Any]) -> AsyncGenerator[Any]:
        outputs: AsyncGenerator[Any] = await self._engine.async_generate(
            rid=secrets.token_hex(16),  # of one length, because aborts match by prefix
            input_ids=list(job.transcript.token_ids),
            stream=True,
            **options,
        )
        return outputs

    async def _first_of(self, outputs: AsyncGenerator[Any]) -> Any:
        with self._reading_prompt() as work:
            output = await anext(outputs, None)
        if output and (began := output["meta_info"].get("forward_entry_time")):
            work.add(max(0, time.time() - began))
        return output

    @contextmanager
    def _reading_prompt(self) -> Iterator[WorkClock]:
        """SGLang says only how many prompts wait, so the newest are taken to be those."""
        work = current_request().work

        def is_being_read() -> bool:
            waiting = sum(each.num_waiting_reqs for each in self._snapshots())
            return work in self._unanswered[: max(0, len(self._unanswered) - waiting)]

        self._unanswered.append(work)
        if self._engine.server_args.disaggregation_mode != "decode":
            work.is_in_batch = is_being_read
        try:
            yield work
        finally:
            self._unanswered.remove(work)
            work.is_in_batch = bool


def _since(earlier: Any, snapshot: Any) -> Any:
    """A load snapshot whose counters start from an earlier one's, if there is one."""
    if earlier is None:
        return snapshot
    since = copy.copy(snapshot)
    since.total_prefill_busy_us -= earlier.total_prefill_busy_us
    since.total_prefill_uncached_tokens -= earlier.total_prefill_uncached_tokens
    since.total_prefill_steps -= earlier.total_prefill_steps
    if earlier.decode_moments:
        moments = zip(snapshot.decode_moments, earlier.decode_moments, strict=True)
        since.decode_moments = [now - then for now, then in moments]
    return since


def _append_new_tokens(
    transcript: Transcript, output: dict[str, Any], received: int, made_up_tokens: int
) -> tuple[list[Token], TriptychError | None]:
    """Each output repeats the whole answer. Add what follows its first `received` tokens."""
    tokens = []
    try:
        for index in range(received, len(output["output_ids"])):
            if transcript.finish:
                break
            logprobs = sampler.checked_logprobs(output, index) if index >= made_up_tokens else None
            tokens.append(transcript.append(output["output_ids"][index], logprobs))
    except TriptychError as error:
        return tokens, error
    return tokens, None


def _abort_error(abort: dict[str, Any], in_handoff: bool, prefill_address: str) -> TriptychError:
    """The error that an abort stands for.

    SGLang reports a failed hand-off as status 500, as it does running out of memory in mid-answer.
    """
    message = f"SGLang aborted the request: {abort.get('message')}"
    status = abort.get("status_code")
    if status == HTTPStatus.BAD_REQUEST:
        return InvalidRequest(message)
    if in_handoff and status == HTTPStatus.INTERNAL_SERVER_ERROR:
        error = Unavailable(message)
        return error.with_peers(prefill_address) if prefill_address else error
    return TriptychError(message)


@contextmanager
def _keeping_our_logging() -> Iterator[None]:
    """Undo what SGLang does to the root logger when it starts."""
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    try:
        yield
    finally:
        root.handlers = handlers
        root.setLevel(level)
