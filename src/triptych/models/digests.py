"""The hashes that tell one checkpoint from another.

Users' embedding files and stores hold them, so no value here may change between releases.
"""

import fcntl
import hashlib
import json
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants as hub

from triptych import v1 as pb

logger = logging.getLogger(__name__)

DIGEST_LENGTH = 32  # hexadecimal digits
CONFIG_FILES = [
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
]
SAMPLE_BYTES = 4096
# A file is hashed in pieces of this size, so that every core can help with it.
PIECE_BYTES = 4 * 2**20


def digest_config(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in (folder / name for name in CONFIG_FILES):
        digest.update(path.read_bytes() if path.exists() else b"-")
    return digest.hexdigest()[:DIGEST_LENGTH]


def digest_sampled_weights(files: list[Path]) -> str:
    """Hash the files' headers and each tensor's start."""
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            header = file.read(header_bytes)
            digest.update(header)
            for tensor in json.loads(header).values():
                start, end = tensor.get("data_offsets", (0, 0))
                file.seek(8 + len(header) + start)
                digest.update(file.read(min(end - start, SAMPLE_BYTES)))
    return digest.hexdigest()[:DIGEST_LENGTH]


def digest_whole_weights(files: list[Path]) -> str:
    """Hash every byte of the files."""
    return digest_text(" ".join(map(_remembered_file_digest, files)))


def whole_fingerprint(model: pb.ModelIdentity) -> str:
    """One name for a model's configuration, its dtype and every byte of its weights."""
    return digest_text(f"{model.fingerprint} {model.whole_weights_digest}")


def with_adapter(digest: str, adapter_digest: str) -> str:
    """The digest of some weights as an adapter changes them, if there is one."""
    return digest_text(f"{digest} {adapter_digest}") if adapter_digest else digest


def digest_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:DIGEST_LENGTH]


def _remembered_file_digest(path: Path) -> str:
    """A file's digest. That of a large file is noted on disk, and used until the file changes."""
    status = path.stat()
    if status.st_size <= PIECE_BYTES:
        return _file_digest(path)
    # A program can put back a file's modification time, as `cp -p` does, but not its change time.
    version = (path.resolve(), status.st_ino, status.st_size, status.st_ctime_ns)
    notes = Path(hub.HF_ASSETS_CACHE, "triptych", "weight-digests")
    with suppress(OSError):  # the hub's cache may be read-only
        notes.mkdir(parents=True, exist_ok=True)
        with (notes / digest_text(repr(version))).open("a+", errors="replace") as note:
            fcntl.flock(note, fcntl.LOCK_EX)  # workers start together, and one read serves them all
            note.seek(0)
            if len(digest := note.read()) != DIGEST_LENGTH:
                logger.info("hashing %s, which later starts will not repeat", path)
                digest = _file_digest(path)
                note.truncate(0)
                note.write(digest)
            return digest
    return _file_digest(path)


def _file_digest(path: Path) -> str:
    with path.open("rb") as file, ThreadPoolExecutor() as threads:

        def piece_digest(start: int) -> bytes:
            return hashlib.sha256(os.pread(file.fileno(), PIECE_BYTES, start)).digest()

        pieces = threads.map(piece_digest, range(0, path.stat().st_size, PIECE_BYTES))
        return hashlib.sha256(b"".join(pieces)).hexdigest()[:DIGEST_LENGTH]
