"""The callers' keys: `--api-key`, and the file of `--api-keys`."""

import hashlib
import logging
import tomllib
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from triptych.errors import Forbidden, StartupError, Unauthenticated
from triptych.rpc.security import token_in
from triptych.settings import FrontSettings
from triptych.telemetry.requests import current_request

logger = logging.getLogger(__name__)


class Caller(BaseModel):
    """One table of the file, without its key."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    models: list[str] | None = Field(None, min_length=1)  # by default, all
    max_running: int | None = Field(None, gt=0)
    tokens_per_minute: int | None = Field(None, gt=0)
    admin: bool = False


OPERATOR = Caller(admin=True)  # whoever has --api-key, or anyone if there is no key at all


class CallerKeys:
    """Tells callers by their keys. The file is read again as soon as it changes."""

    def __init__(self, settings: FrontSettings) -> None:
        self.is_open = not (settings.api_key or settings.api_keys)
        self._file = settings.api_keys.expanduser() if settings.api_keys else None
        # By hash, so that the time that a look-up takes says nothing of a key.
        self._own_key = {_hash(settings.api_key.encode()): ""} if settings.api_key else {}
        self._names = self._own_key
        self._callers = {"": OPERATOR}
        self._version: object = None
        try:
            self._refresh()
        except ValueError as error:
            raise StartupError(f"cannot use --api-keys {self._file}: {error}") from None

    def identify(self, header: str | None) -> str | None:
        """The name of the caller whose key this `authorization` header holds."""
        try:
            self._refresh()
        except ValueError as error:
            logger.error("the keys stay as they were, since %s is wrong: %s", self._file, error)
        return "" if self.is_open else self._names.get(_hash(token_in(header)))

    def current(self) -> Caller:
        """The caller of the request that is being served."""
        name = "" if self.is_open else current_request().caller_name
        if name is None or name not in self._callers:
            raise Unauthenticated("this key has been withdrawn")
        return self._callers[name]

    def check_admin(self) -> None:
        if not self.current().admin:
            raise Forbidden("this needs the key of a caller with `admin = true`, or --api-key")

    def _refresh(self) -> None:
        """Raises `ValueError` once for each version of the file that is wrong."""
        if not self._file or (version := _version_of(self._file)) == self._version:
            return
        self._version = version
        names, callers = dict(self._own_key), {"": OPERATOR}
        for name, table in _read_tables(self._file).items():
            key = _hash(_take_key(name, table).encode())
            if key in names:
                raise ValueError(f"[{name}] has the same key as {names[key] or '--api-key'}")
            try:
                names[key], callers[name] = name, Caller.model_validate(table)
            except ValidationError as error:
                first = error.errors()[0]
                raise ValueError(f"in [{name}], {first['loc'][0]}: {first['msg']}") from None
        self._names, self._callers = names, callers


def _version_of(file: Path) -> object:
    try:
        status = file.stat()
    except OSError as error:
        return error.errno
    return status.st_ino, status.st_size, status.st_ctime_ns


def _read_tables(file: Path) -> dict[str, dict[str, object]]:
    """No message here may quote the file, which holds keys."""
    try:
        tables = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ValueError(error.strerror) from None
    except UnicodeError:
        raise ValueError("it is not UTF-8 text; save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"it is not TOML: {error}") from None
    if not tables:  # as for a moment while an editor saves it
        raise ValueError("it names no caller")
    if "" in tables or not all(isinstance(each, dict) for each in tables.values()):
        raise ValueError("each caller needs a table, such as [alice], with its `key` below that")
    return tables


def _take_key(name: str, table: dict[str, object]) -> str:
    key = table.pop("key", None)
    if not (isinstance(key, str) and key and key.isascii() and key.isprintable()):
        raise ValueError(f"[{name}] needs a `key`: printable ASCII, in quotes")
    if key != key.strip():
        raise ValueError(f"the key of [{name}] has a space around it")
    return key


def _hash(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
