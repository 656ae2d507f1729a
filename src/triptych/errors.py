"""The errors that cross a process boundary. Code decides by their types, never by their text."""

import re
from traceback import walk_tb
from typing import Self

RETRY_AFTER_SECONDS = 2


class TriptychError(Exception):
    """A failure with a message for the caller. `code` is the name of its gRPC status."""

    code = "INTERNAL"
    # The workers that were being called when it happened, nearest first.
    peer_addresses: tuple[str, ...] = ()
    request_id = ""  # on a caller's side: finds the request in the server's logs and traces
    cause = ""  # what a log may say of it, where `cause_of` could not work that out

    @staticmethod
    def with_code(code: str, message: str, cause: str = "") -> "TriptychError":
        """An error of the class that stands for that gRPC status."""
        kinds = {kind.code: kind for kind in TriptychError.__subclasses__()}
        error = kinds.get(code, TriptychError)(message)
        error.code, error.cause = code, cause
        return error

    def with_peers(self, *addresses: str) -> Self:
        self.peer_addresses = addresses
        return self


class InvalidRequest(TriptychError):
    """The request is wrong, and sending it again will not help."""

    code = "INVALID_ARGUMENT"


class ContextLengthExceeded(InvalidRequest):
    """The prompt, or the prompt with its longest answer, does not fit in the context.

    Agents trim their history on this error, so each API reports it in the words that they know.
    """

    def __init__(
        self,
        message: str,
        context_tokens: int,
        prompt_tokens: int | None = None,  # unknown if it was too long to be worth counting
        max_tokens: int | None = None,  # given only if the prompt alone would fit
    ) -> None:
        super().__init__(message)
        self.context_tokens = context_tokens
        self.prompt_tokens = prompt_tokens
        self.max_tokens = max_tokens


class NotFound(TriptychError):
    """A model or a lease that is not there."""

    code = "NOT_FOUND"


class CacheMiss(TriptychError):
    """The request counted on a cached prefix, or on an adapter, that the worker does not hold."""

    code = "OUT_OF_RANGE"


class Mismatch(TriptychError):
    """Two parts that do not belong together, such as a ticket and another model."""

    code = "FAILED_PRECONDITION"


class Forbidden(TriptychError):
    """The settings do not allow it."""

    code = "PERMISSION_DENIED"


class Unauthenticated(TriptychError):
    """The caller's key or token is missing or wrong."""

    code = "UNAUTHENTICATED"


class Unavailable(TriptychError):
    """A worker cannot be reached. The same request may succeed later."""

    code = "UNAVAILABLE"


class ConnectionFailed(Unavailable):
    """The callee itself gave no answer, as opposed to answering that it cannot serve."""


class DeadlineExceeded(TriptychError):
    """The time allowed for a call has passed."""

    code = "DEADLINE_EXCEEDED"


class Cancelled(TriptychError):
    """A call was cut short, as when its server stops."""

    code = "CANCELLED"


class Overloaded(TriptychError):
    """A queue is full. Send the request again after `retry_after_seconds`."""

    code = "RESOURCE_EXHAUSTED"
    retry_after_seconds = RETRY_AFTER_SECONDS


class OverQuota(Overloaded):
    """The caller is past a limit of its own, however idle the server is."""

    def __init__(self, message: str, retry_after_seconds: int = RETRY_AFTER_SECONDS) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


class Abandoned(TriptychError):
    """Too many workers were lost while they held the request. It may be what kills them."""

    code = "ABORTED"


class StartupError(Exception):
    """A service cannot start. The message says what to change."""


def error_code(error: BaseException) -> str:
    """The name of the gRPC status that a call ends with when this is raised."""
    if isinstance(error, TriptychError):
        return error.code
    return "INTERNAL" if isinstance(error, Exception) else "CANCELLED"


def cause_of(error: BaseException) -> str:
    """What a log may say of an error: its message, without anything that came from the request.

    A message may quote a prompt or an answer, so only the words that are written in the functions
    that raised it are kept. Those of the errors that name a worker or a limit are all safe.
    """
    if not isinstance(error, TriptychError):
        return type(error).__name__ if isinstance(error, Exception) else "the caller left"
    message = str(error)
    if isinstance(error, Unavailable | Mismatch | Forbidden | Overloaded | Unauthenticated):
        return message
    phrases: set[str] = set()
    link: BaseException | None = error
    while link:
        if isinstance(link, TriptychError) and link.cause:
            return link.cause
        for frame, _ in walk_tb(link.__traceback__):
            phrases.update(each for each in frame.f_code.co_consts if isinstance(each, str))
        link = link.__context__
    is_ours = [False] * len(message := message[:1000])
    for phrase in phrases:
        for found in re.finditer(re.escape(phrase), message) if len(phrase) > 3 else ():
            is_ours[found.start() : found.end()] = [True] * len(phrase)
    kept = "".join(each if ours else "\0" for each, ours in zip(message, is_ours, strict=True))
    return re.sub("\0+", "...", kept)


def drop_traceback(error: BaseException) -> None:
    """Call this on an error that has been answered, to free what its request held.

    Its frames often refer back to it, and such a cycle lasts until the collector's next full
    pass. That pass is brought on by the number of objects, not by megabytes of images.
    """
    error.__traceback__ = error.__context__ = error.__cause__ = None
