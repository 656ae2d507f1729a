"""Gathers the tokens of one caller's many answers into one message at a time."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from triptych import v1 as pb
from triptych.errors import InvalidRequest

SHORTEST_ID = 16  # so that no other caller can guess it
ANSWERS_PER_INTERVAL = 256  # a message for more is a longer job for the gateway


class Feed:
    """The tokens that wait for one `Feed` call's next message.

    A message costs its readers far more than a token does, so fast steps share one. A caller that
    is behind also gets several steps' tokens in one, and so catches up.
    """

    def __init__(self, interval_seconds: float = 0) -> None:
        self._interval_seconds = interval_seconds
        self._due_at = 0.0
        self._unsent: dict[int, list[int]] = {}  # by key
        self._has_tokens = asyncio.Event()

    def add(self, key: int, token_id: int) -> None:
        if key in self._unsent:
            self._unsent[key].append(token_id)
            return
        if not self._unsent:
            self._has_tokens.set()
        self._unsent[key] = [token_id]

    def drop(self, key: int) -> None:
        self._unsent.pop(key, None)

    async def next_message(self) -> pb.FeedResponse:
        await asyncio.sleep(self._due_at - time.monotonic())
        while not self._unsent:
            self._has_tokens.clear()
            await self._has_tokens.wait()
        unsent, self._unsent = self._unsent, {}
        intervals = 1 + min(len(unsent) / ANSWERS_PER_INTERVAL, 1)
        self._due_at = time.monotonic() + intervals * self._interval_seconds
        token_ids = [token_id for each in unsent.values() for token_id in each]
        return pb.FeedResponse(keys=unsent, counts=map(len, unsent.values()), token_ids=token_ids)


class FedAnswer:
    """One answer's place in a feed, and every token that it has put there."""

    def __init__(self, feed: Feed, key: int) -> None:
        self.token_ids: list[int] = []
        self._feed = feed
        self._key = key

    def add(self, token_id: int) -> None:
        self.token_ids.append(token_id)
        self._feed.add(self._key, token_id)


class OpenFeeds:
    """A decode worker's feeds, by their ids."""

    def __init__(self, interval_seconds: float) -> None:
        self._interval_seconds = interval_seconds
        self._feeds: dict[str, Feed] = {}

    @contextmanager
    def open(self, feed_id: str) -> Iterator[Feed]:
        if len(feed_id) < SHORTEST_ID or feed_id in self._feeds:
            raise InvalidRequest(f"feed_id must be unused, and {SHORTEST_ID} characters or more")
        self._feeds[feed_id] = Feed(self._interval_seconds)
        try:
            yield self._feeds[feed_id]
        finally:
            del self._feeds[feed_id]

    @contextmanager
    def join(self, request: pb.DecodeRequest) -> Iterator[FedAnswer | None]:
        """Yields the answer's place in its feed, or None if its own call must carry its tokens."""
        feed = self._feeds.get(request.feed_id)
        if feed is None or request.sampling.HasField("logprobs"):
            yield None
            return
        try:
            yield FedAnswer(feed, request.feed_key)
        finally:
            feed.drop(request.feed_key)
