"""Takes a decode worker's tokens, a step at a time, and hands each to its answer."""

import asyncio
import secrets
from collections.abc import AsyncIterable, Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from triptych import v1 as pb

# Takes an answer's next tokens, and returns whether it wants more.
TakeTokens = Callable[[Sequence[int]], bool]


class FeedSubscription:
    """One answer's share of a feed, which runs apart from the answer's own `Decode` call.

    Tokens that overtake the call's first message are held until `start`. Those that its last
    message overtakes are taken from that message.
    """

    def __init__(self, key: int) -> None:
        self.key = key
        self._is_unwanted = asyncio.Event()
        self._error: Exception | None = None
        self._received = 0
        self._early: list[int] = []
        self._take: TakeTokens | None = None

    def start(self, take: TakeTokens) -> None:
        self._take = take
        self._hand_on(self._early)

    def receive(self, token_ids: Sequence[int]) -> None:
        self._received += len(token_ids)
        self._hand_on(token_ids)

    def catch_up(self, fed_token_ids: Sequence[int]) -> None:
        """Takes what has not come by the feed, and ignores the feed from then on."""
        self._hand_on(fed_token_ids[self._received :])
        self._take = None
        self._raise_any_error()

    async def wait_until_unwanted(self) -> None:
        """Until the answer wants no more tokens, or has raised an error in taking them."""
        await self._is_unwanted.wait()
        self._raise_any_error()

    def _raise_any_error(self) -> None:
        if self._error:
            raise self._error

    def _hand_on(self, token_ids: Sequence[int]) -> None:
        if self._take is None:
            self._early += token_ids
        elif token_ids and not self._is_unwanted.is_set():
            try:
                wants_more = self._take(token_ids)
            except Exception as error:  # it is this answer's, and must not end the feed
                self._error = error
                wants_more = False
            if not wants_more:
                self._is_unwanted.set()


class TokenFeed:
    """One session's `Feed` call. Without it, every token would cost each end a gRPC message."""

    def __init__(self) -> None:
        self.id = secrets.token_hex(16)
        self._keys = count()
        self._subscriptions: dict[int, FeedSubscription] = {}

    @contextmanager
    def subscribe(self) -> Iterator[FeedSubscription]:
        subscription = FeedSubscription(next(self._keys))
        self._subscriptions[subscription.key] = subscription
        try:
            yield subscription
        finally:
            del self._subscriptions[subscription.key]

    async def distribute(self, messages: AsyncIterable[pb.FeedResponse]) -> None:
        async for message in messages:
            token_ids = list(message.token_ids)
            start = 0
            for key, length in zip(message.keys, message.counts, strict=True):
                if subscription := self._subscriptions.get(key):
                    subscription.receive(token_ids[start : start + length])
                start += length
