"""Reads the adapters that a gateway serves, and keeps the copy that it sends to workers."""

import asyncio
import os
import weakref
from collections.abc import AsyncIterator, Collection, Iterable
from pathlib import Path
from tempfile import TemporaryFile

from triptych import v1 as pb
from triptych.errors import Forbidden, InvalidRequest, StartupError
from triptych.models.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from triptych.models.hub import Snapshot
from triptych.models.lora import SERVE_ALONE, read_lora
from triptych.protocol.pieces import PIECE_BYTES

TEMPLATE_FILE = "chat_template.jinja"
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, TEMPLATE_FILE)


class ServedAdapter:
    """An adapter as it was when it was read. Its folder may change, or go, while it is served."""

    def __init__(self, name: str, folder: Path, chat_templates: Collection[str]) -> None:
        """This reads whole files, so call it on a thread. Raises `InvalidRequest`."""
        self.problem = ""  # why a worker has refused it
        try:
            _check_template(folder / TEMPLATE_FILE, chat_templates)
            self._config = (folder / ADAPTER_CONFIG).read_bytes()
            weights = (folder / ADAPTER_WEIGHTS).read_bytes()
            lora = read_lora(self._config, weights)
            self._copy = TemporaryFile(prefix="triptych-")  # noqa: SIM115 (as long as this lasts)
            weakref.finalize(self, self._copy.close)
            self._copy.write(weights)
            self._copy.flush()
        except (OSError, ValueError) as error:
            raise InvalidRequest(f"the adapter {name!r} cannot be served: {error}") from None
        self.message = pb.Adapter(name=name, digest=lora.digest, encoder_digest=lora.encoder_digest)
        self._size = len(weights)

    async def pieces(self) -> AsyncIterator[pb.ReceiveAdapterRequest]:
        yield pb.ReceiveAdapterRequest(adapter=self.message, config=self._config)
        for start in range(0, self._size, PIECE_BYTES):
            piece = await asyncio.to_thread(os.pread, self._copy.fileno(), PIECE_BYTES, start)
            yield pb.ReceiveAdapterRequest(weights=piece)


def _check_template(file: Path, served: Collection[str]) -> None:
    """An adapter that was trained on other prompts would answer ours badly, and nobody be told."""
    if file.exists() and file.read_text("utf-8-sig").split() not in [
        each.split() for each in served
    ]:
        raise ValueError(
            f"its {TEMPLATE_FILE} is not the base model's. {SERVE_ALONE}, or delete that file"
        )


def named_paths(entries: Iterable[str]) -> dict[str, str]:
    """Reads --lora-modules."""
    paths: dict[str, str] = {}
    for entry in entries:
        name, _, path = (each.strip() for each in entry.partition("="))
        if not (name and path):
            raise StartupError(f"--lora-modules takes NAME=PATH, not {entry!r}")
        if paths.setdefault(name, path) != path:
            raise StartupError(f"--lora-modules names {name!r} twice")
    return paths


def adapter_folder(name: str, path: str) -> Path:
    """The folder of one of --lora-modules, which is downloaded if it is on the hub."""
    try:
        snapshot = Snapshot(path)
        snapshot.fetch(ADAPTER_WEIGHTS)
    except StartupError as error:
        raise StartupError(f"cannot open the adapter {name!r}: {error}") from None
    return snapshot.folder


def allowed_folder(path: str, allowed: Path) -> Path:
    """The folder that a run-time load names. No link may lead out of the allowed one."""
    try:
        root = allowed.expanduser().resolve()
        folder = (root / path).resolve()
        places = [folder, *((folder / name).resolve() for name in ADAPTER_FILES)]
        if all(each.is_relative_to(root) for each in places):
            return folder
    except (OSError, RuntimeError, ValueError):  # a loop of links, a null byte
        pass
    raise Forbidden("lora_path must lie within --allowed-lora-path")
