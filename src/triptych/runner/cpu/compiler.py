"""Builds a C file of this folder for this processor, with the host's compiler."""

import ctypes
import fcntl
import hashlib
import os
import platform
import shlex
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

SOURCES = Path(__file__).parent
CACHE = Path("~/.cache/triptych/kernels")
# Not -ffast-math: NaN must reach the sampler, and sums must keep their order.
FLAGS = "-O3 -march=native -ffp-contract=fast -fno-math-errno -fno-trapping-math -fopenmp"
if platform.machine() == "x86_64":
    FLAGS += " -mprefer-vector-width=512"  # or plain loops would use half of each vector


@cache
def load_library(name: str, more_flags: str = "") -> ctypes.CDLL:
    """Load the library built from `name`.c, and build it first unless it is in the cache."""
    compiler = shlex.split(f"{os.environ.get('CC') or 'cc'} {FLAGS} {more_flags}")
    with suppress(OSError, RuntimeError):  # no home, one that cannot be written, or a damaged file
        return _load_from(CACHE.expanduser(), name, compiler)
    with TemporaryDirectory(prefix="triptych-") as temporary:
        return _load_from(Path(temporary), name, compiler)


def _load_from(folder: Path, name: str, compiler: list[str]) -> ctypes.CDLL:
    # The predefined macros tell the compiler's version and the processor's features.
    macros = sorted(_run([*compiler, "-dM", "-E", "-x", "c", os.devnull]).splitlines())
    sources = [path.read_text() for path in sorted(SOURCES.glob("*.[ch]"))]
    digest = hashlib.sha256(repr((compiler, macros, sources)).encode()).hexdigest()
    library = folder / f"{name}-{digest[:32]}.so"
    folder.mkdir(parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # workers start together, and one build serves them all
        if not library.exists():
            partial = library.with_suffix(".partial")
            _run([*compiler, "-shared", "-fPIC", f"{SOURCES / name}.c", "-o", str(partial), "-lm"])
            partial.rename(library)
    return ctypes.CDLL(str(library))


def _run(command: list[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True)
    except FileNotFoundError:
        raise RuntimeError(f"it needs a C compiler, and {command[0]} was not found") from None
    if result.returncode:
        raise RuntimeError(f"{command[0]} cannot build it: {result.stderr.strip()[:500]}")
    return result.stdout
