"""Compiles a format once in a process of its own, to learn whether a service safely can.

llguidance's own limits leave gaps. A chain of 2,000 `$ref`s overflows its stack, which ends the
process, and a few kilobytes of references with keywords beside them take it exponential time.
"""

import signal
import subprocess
import sys
from pathlib import Path

import llguidance

from triptych.errors import Unavailable

MEMORY_MIB = 512
SCRIPT = str(Path(__file__).with_name("trial_script.py"))


def compiles_within(source: str, seconds: float) -> bool:
    """Whether llguidance comes to an end with a grammar. That end may be an error of its own."""
    package_folder = str(Path(llguidance.__file__).parent)
    command = [sys.executable, "-I", "-S", SCRIPT, package_folder, str(seconds), str(MEMORY_MIB)]
    trial = subprocess.run(command, input=source.encode(), capture_output=True)
    if trial.returncode in (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT):  # no limit's
        raise Unavailable("the trial compile of the structured output was ended from outside")
    if trial.returncode > 0:  # each limit ends it by a signal, so this is no fault of the format's
        raise RuntimeError(f"a format's trial compile failed: {trial.stderr[-500:]!r}")
    return trial.returncode == 0
