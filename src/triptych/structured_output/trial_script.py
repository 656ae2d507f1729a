"""The process of a trial compile. It reads a grammar, and dies by a signal if it passes a limit.

A request waits for it. So it runs without site-packages, and loads only llguidance's extension
module, in a fraction of the time that importing the package takes.
"""

import importlib
import json
import resource
import signal
import sys
import threading

STACK_BYTES = 3 * 2**19  # a service's threads have at least 2 MiB


def main(package_folder: str, seconds: str, memory_mib: str) -> None:
    sys.path.append(package_folder)
    extension = importlib.import_module("_lib")
    grammar = json.load(sys.stdin.buffer)

    def compile_and_start() -> None:
        matcher = extension.LLMatcher(extension.LLTokenizer("byte"), grammar, log_level=0)
        matcher.compute_logit_bias()

    memory_bytes = int(memory_mib) * 2**20
    resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.setitimer(signal.ITIMER_PROF, float(seconds))  # processor time, whatever the load
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=compile_and_start).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
