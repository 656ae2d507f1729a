"""The output file, which a run that is killed at any moment leaves fit to be carried on."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from triptych_cli.batch.items import BatchStopped
from triptych_cli.batch.results import LINE_START, ResultLine


class OutputFile:
    """A locked file of results. It changes only by an appended line, or by an atomic rename."""

    def __init__(self, path: Path) -> None:
        self.name = path
        self._path = Path(os.path.realpath(path))  # a rename must not replace a link
        self._kept = bytearray()  # a flag for each line that has been read
        self._is_tidy = True
        with self._stopping_on_error():
            self._file = self._open_locked(self._path)

    def earlier_results(self) -> Iterator[ResultLine]:
        """Yield the results that the file holds. `tidy` removes those that are not kept."""
        has_results = False
        for number, line in enumerate(self._lines(), 1):
            self._kept.append(False)
            is_whole = line.endswith(b"\n")
            self._is_tidy &= is_whole
            try:
                result = ResultLine.parse(line)
            except (ValueError, RecursionError):
                is_ours = has_results or LINE_START.startswith(line[: len(LINE_START)])
                if not line.strip() or (is_ours and not is_whole):
                    continue
                raise BatchStopped(
                    f"{self.name} is not an output of `triptych batch`: line {number} is not one "
                    "of its results. Choose another --output"
                ) from None
            has_results = True
            yield result

    def keep(self) -> None:
        """Keep the result that `earlier_results` has just yielded."""
        self._kept[-1] = True

    def tidy(self) -> None:
        """Leave only the kept lines, each of them whole."""
        if self._is_tidy and all(self._kept):
            return
        # Its name is fixed, so a killed run's copy is reused, and hidden, so it is never an input.
        path = self._path.with_name(f".{self._path.name}.tmp")
        with self._stopping_on_error():
            path.unlink(missing_ok=True)
            copy = self._open_locked(path)
            shutil.copymode(self._path, path)
            for line, is_kept in zip(self._lines(), self._kept, strict=True):
                if is_kept:
                    _write(copy, line.removesuffix(b"\n") + b"\n")
            os.fsync(copy.fileno())
            path.replace(self._path)
        self._file.close()
        self._file = copy

    def append(self, result: ResultLine) -> None:
        with self._stopping_on_error():
            _write(self._file, result.to_bytes())

    def close(self) -> None:
        with self._stopping_on_error(), self._file:
            os.fsync(self._file.fileno())

    def _lines(self) -> Iterator[bytes]:
        # Through the locked descriptor, since on NFS closing another one would drop the lock.
        with os.fdopen(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            yield from file

    def _open_locked(self, path: Path) -> IO[bytes]:
        if path.exists() and not path.is_file():
            raise BatchStopped(f"{self.name} is not a regular file. Choose another --output")
        file = path.open("a+b", buffering=0)
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Another run may have renamed its tidied copy over the file that we opened.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        file.close()
        raise BatchStopped(f"another `triptych batch` is writing to {self.name}")

    @contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BatchStopped(f"cannot write {self.name}: {error.strerror}") from None


def _write(file: IO[bytes], line: bytes) -> None:
    """Append a whole line, or nothing if the disk fills up."""
    size = file.seek(0, os.SEEK_END)
    try:
        while line:
            line = line[file.write(line) :]
    except OSError:
        file.truncate(size)
        raise
