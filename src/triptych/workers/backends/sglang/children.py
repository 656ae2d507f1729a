"""The entry points of SGLang's scheduler and detokenizer processes, with our patches."""

import multiprocessing
import signal
import threading
from typing import Any, NoReturn

from triptych.settings import RunnerChoice
from triptych.workers.backends.sglang.patches.late_writes import guard_against_late_writes
from triptych.workers.backends.sglang.patches.redial import redial_after_failed_writes
from triptych.workers.lifetime import die_with_parent, exit_now


def run_scheduler(
    model: str,
    commit: str | None,
    runner: RunnerChoice,
    server_args: Any,
    *arguments: Any,
    **options: Any,
) -> None:
    _follow_the_worker()
    from sglang.srt.managers.scheduler import run_scheduler_process

    from triptych.models.checkpoint import Checkpoint
    from triptych.workers.backends.sglang import families
    from triptych.workers.backends.sglang.patches.language_model import load_only_the_language_model
    from triptych.workers.backends.sglang.sampler import SampledAnswer

    families.import_all()
    SampledAnswer.checkpoint = checkpoint = Checkpoint(model, commit, runner=runner)
    checkpoint.vocabulary  # noqa: B018 (built now, or the first request would wait seconds)
    load_only_the_language_model(checkpoint, server_args.model_path)
    guard_against_late_writes()
    redial_after_failed_writes()
    threading.excepthook = _die_with_thread
    run_scheduler_process(server_args, *arguments, **options)


def run_detokenizer(*arguments: Any, **options: Any) -> None:
    _follow_the_worker()
    from sglang.srt.managers.detokenizer_manager import run_detokenizer_process

    run_detokenizer_process(*arguments, **options)


def _follow_the_worker() -> None:
    """Make this process end with the worker, and only then.

    SGLang's own guard misses a worker that dies while its children are still importing.
    """
    if parent := multiprocessing.parent_process():
        die_with_parent(parent.pid or 0)
    # Ctrl-C and systemd signal every process at once, and the worker must drain first.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def _die_with_thread(failure: threading.ExceptHookArgs) -> NoReturn:
    """End the scheduler when one of its threads fails.

    Without that thread it would look healthy while every hand-off hangs.
    """
    threading.__excepthook__(failure)
    exit_now(1)
