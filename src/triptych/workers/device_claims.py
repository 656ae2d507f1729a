"""Gives replicas that were started alike a device each."""

import fcntl
import os
from itertools import count
from pathlib import Path

from triptych.errors import StartupError


def claim_device(devices: list[str], folder: Path) -> str:
    """The first device with the fewest live claims. A claim ends with its process."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        claims = ((device, folder / f"{device}.{nth}") for nth in count() for device in devices)
        return next(device for device, path in claims if try_lock(path) is not None)
    except OSError as error:
        raise StartupError(f"cannot claim a device in --claims-folder: {error}") from None


def try_lock(path: Path) -> int | None:
    """Lock the file and return its descriptor, if nobody else has. Closing that ends the lock."""
    file = os.open(path, os.O_CREAT | os.O_RDWR, 0o666)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(file)
        return None
    return file
