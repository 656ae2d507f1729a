"""What SGLang's scheduler and detokenizer processes start with."""

import multiprocessing
import pkgutil
import signal
from typing import Any

from triptych.serving.lifetime import die_with_parent


def run_child(function: str, *arguments: Any, **options: Any) -> None:
    """SGLang's own guard misses a worker that dies while its children are still importing."""
    if parent := multiprocessing.parent_process():
        die_with_parent(parent.pid or 0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C asks the worker to drain first
    pkgutil.resolve_name(function)(*arguments, **options)
