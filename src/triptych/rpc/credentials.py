"""Makes up the key and the token of a service that the network can reach, if it was given none."""

import fcntl
import os
import secrets
from pathlib import Path
from typing import TypeVar

from triptych.errors import StartupError
from triptych.rpc.addresses import is_loopback
from triptych.settings import FrontSettings, NetworkSettings

Front = TypeVar("Front", bound=FrontSettings)
Service = TypeVar("Service", bound=NetworkSettings)


def with_api_key(settings: Front, reachable_at: str) -> Front:
    """The settings, with a key unless only this machine or a certificate's holder can call."""
    if settings.api_key and settings.no_api_key:
        raise StartupError("--no-api-key contradicts --api-key or TRIPTYCH_API_KEY; give only one")
    if settings.api_keys and settings.no_api_key:
        raise StartupError("--no-api-key contradicts --api-keys; give only one")
    has_keys = settings.api_key or settings.api_keys
    is_closed = has_keys or settings.tls_client_ca or is_loopback(reachable_at)
    if is_closed or settings.no_api_key:
        return settings
    key = _kept_secret(settings.secrets_folder, "api-key")
    return settings.model_copy(update={"api_key": key})


def with_worker_token(settings: Service) -> Service:
    """The settings, with the token of all the services that share the secrets' folder."""
    if settings.worker_token and settings.no_worker_token:
        raise StartupError(
            "--no-worker-token contradicts --worker-token or TRIPTYCH_WORKER_TOKEN; give only one"
        )
    if settings.worker_token or settings.no_worker_token:
        return settings
    token = _kept_secret(settings.secrets_folder, "worker-token")
    return settings.model_copy(update={"worker_token": token})


def _kept_secret(folder: Path, name: str) -> str:
    """It is made once and kept, so that a restart locks no caller out."""
    path = folder.expanduser() / name
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # services start together
            if not (secret := file.read().strip()):
                file.write(secret := secrets.token_hex(16))
            return secret
    except OSError as error:
        raise StartupError(
            f"there is no --{name}, and one that is made up cannot be kept in {path} "
            f"({error.strerror}). Give --{name}, another --secrets-folder, or --no-{name}"
        ) from None
