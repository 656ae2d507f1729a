"""The second tier of the embedding cache: a folder that encoders share and that outlives them.

Nothing here fails a request. A file that is not exactly right is a miss, and a write may be lost.
"""

import fcntl
import hashlib
import logging
import os
import re
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from triptych.errors import StartupError

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
STORE_FILE_NAME = re.compile(
    r"v\d+-[0-9a-f]{32}-[0-9a-f]{64}\.safetensors"
)  # no other file is ever deleted
MOST_WAITING_WRITES = 64
KEPT_AFTER_EVICTION = 0.9  # so that the folder is not listed for every write


class EmbeddingStore:
    """A folder with one file of embeddings for each unit, which evicts the least recently used.

    Files are named by the model's `fingerprint`. The first release named them by a
    `sampled_fingerprint`, which two models can share, so those are read but never written.
    """

    def __init__(
        self, folder: Path, limit_bytes: int, fingerprint: str, sampled_fingerprint: str = ""
    ) -> None:
        self._folder = folder.expanduser()
        self._limit_bytes = limit_bytes
        self._fingerprint = fingerprint
        self._readable_fingerprints = [fingerprint]
        self._writer = ThreadPoolExecutor(1, "store")
        self._write_slots = threading.Semaphore(MOST_WAITING_WRITES)
        self._is_failing = False
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if any(self._files_of(sampled_fingerprint)) and self._inherit(sampled_fingerprint):
                self._readable_fingerprints.append(sampled_fingerprint)
        except OSError as error:
            raise StartupError(f"cannot use --embedding-store {folder}: {error}") from None

    def read(self, key: bytes, shape: tuple[int, int]) -> Tensor | None:
        """The unit's embeddings, or None on a miss. This reads a file, so run it on a thread."""
        for fingerprint in self._readable_fingerprints:
            if (rows := _read_rows(self._path(fingerprint, key), shape)) is not None:
                return rows
        return None

    def write_soon(self, key: bytes, rows: Tensor) -> None:
        """Queue a write on the store's own thread, or drop it if too many are waiting."""
        if self._write_slots.acquire(blocking=False):
            self._writer.submit(self.write, key, rows).add_done_callback(
                lambda _: self._write_slots.release()
            )

    def write(self, key: bytes, rows: Tensor) -> None:
        path = self._path(self._fingerprint, key)
        tensors = {"rows": rows, "checksum": _checksum(path, rows)}
        content = save(tensors, {"triptych_store_format": str(FORMAT_VERSION)})
        if len(content) > self._limit_bytes:
            return
        try:
            with self._locked() as ledger:
                self._reserve_bytes(ledger, len(content))
                self._write_atomically(path, content)
        except OSError as error:
            if not self._is_failing:
                logger.warning("the embedding store takes no writes: %s", error)
            self._is_failing = True
        else:
            self._is_failing = False

    def clear(self) -> None:
        """Wait for the queued writes, and then delete this model's files. Run it on a thread."""
        self._writer.submit(lambda: None).result()
        for fingerprint in self._readable_fingerprints:
            for path in self._files_of(fingerprint):
                path.unlink(missing_ok=True)

    def _path(self, fingerprint: str, key: bytes) -> Path:
        return self._folder / f"v{FORMAT_VERSION}-{fingerprint}-{key.hex()}.safetensors"

    def _files_of(self, fingerprint: str) -> Iterator[Path]:
        return self._folder.glob(f"v{FORMAT_VERSION}-{fingerprint}-*.safetensors")

    def _inherit(self, sampled_fingerprint: str) -> bool:
        """Whether the files under that name count as this model's.

        They do not say which of the models that share the name made them. The first to ask is the
        likeliest, since it is usually the same stack after an upgrade, so it is noted as the heir.
        """
        note = self._folder / f"triptych.heir-{sampled_fingerprint}"
        ours = self._fingerprint.encode()
        if not note.exists():
            with suppress(OSError), self._locked():
                if not note.exists():  # another encoder may have been quicker
                    self._write_atomically(note, ours)
        try:
            return note.read_bytes() == ours
        except OSError:
            return not note.exists()  # a store that cannot be written still gives its hits

    def _write_atomically(self, path: Path, content: bytes) -> None:
        """Write a file whole or not at all. The caller holds the lock."""
        partial = self._folder / "triptych.partial"
        try:
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """Lock out the writers of all processes, and yield the ledger's file descriptor.

        The ledger holds the folder's size in bytes. The lock ends with its holder.
        """
        self._folder.mkdir(parents=True, exist_ok=True)
        ledger = os.open(self._folder / "triptych.ledger", os.O_CREAT | os.O_RDWR, 0o666)
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            yield ledger
        finally:
            os.close(ledger)

    def _reserve_bytes(self, ledger: int, size: int) -> None:
        """Add `size` to the ledger, evicting files if the total would pass the limit.

        The ledger is written before the file, so a kill can only leave it too high.
        """
        noted = os.pread(ledger, 20, 0)
        total = int(noted) if len(noted) == 20 and noted.isdigit() else self._limit_bytes
        if total + size > self._limit_bytes:
            total = self._evict_down_to(int(self._limit_bytes * KEPT_AFTER_EVICTION) - size)
        os.pwrite(ledger, b"%020d" % (total + size), 0)

    def _evict_down_to(self, size: int) -> int:
        files = []
        for entry in os.scandir(self._folder):
            with suppress(FileNotFoundError):
                if STORE_FILE_NAME.fullmatch(entry.name) and entry.is_file():
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        total = sum(length for _, length, _ in files)
        for _, length, path in sorted(files):
            if total <= size:
                break
            Path(path).unlink(missing_ok=True)
            total -= length
        return total


def _read_rows(path: Path, shape: tuple[int, int]) -> Tensor | None:
    with suppress(OSError, SafetensorError, KeyError, RuntimeError, ValueError):
        if not path.is_file() or path.stat().st_size > 4 * shape[0] * shape[1] + 4096:
            return None
        tensors = load(path.read_bytes())
        rows = tensors["rows"]
        if rows.shape == shape and torch.equal(tensors["checksum"], _checksum(path, rows)):
            with suppress(OSError):
                os.utime(path)  # the time of the last use
            return rows
    return None


def _checksum(path: Path, rows: Tensor) -> Tensor:
    """A digest of the rows and the file's name, so a good file under another's name is a miss."""
    digest = hashlib.sha256(f"{path.name} {rows.dtype}".encode())
    digest.update(rows.contiguous().view(torch.uint8).numpy().data)
    return torch.tensor(list(digest.digest()), dtype=torch.uint8)
