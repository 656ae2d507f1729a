"""A service's background tasks."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Coroutine, Iterable, Sequence
from contextlib import aclosing
from typing import Any, TypeVar

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


async def all_of(work: Iterable[Awaitable[Result]]) -> list[Result]:
    """Every result, or the first error once the rest have been cancelled and have ended."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def merged(streams: Sequence[AsyncGenerator[Result]]) -> AsyncGenerator[Result]:
    """The streams' items as they come. Each runs in a task of its own, at most one item ahead."""
    items: asyncio.Queue[tuple[Result] | None] = asyncio.Queue()
    room = asyncio.Semaphore(len(streams))

    async def relay(stream: AsyncGenerator[Result]) -> None:
        async with aclosing(stream):
            async for item in stream:
                await room.acquire()
                items.put_nowait((item,))

    relaying = asyncio.create_task(all_of(map(relay, streams)))
    relaying.add_done_callback(lambda _: items.put_nowait(None))
    try:
        while item := await items.get():
            room.release()
            yield item[0]
        relaying.result()
    finally:
        relaying.cancel()
        await asyncio.gather(relaying, return_exceptions=True)


class Tasks:
    """A task that raises sets `crashed`: a service without its loops must not look alive."""

    def __init__(self) -> None:
        self.crashed = asyncio.Event()
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._ended)
        return task

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._running.remove(task)
        if not task.cancelled() and task.exception():
            logger.error("a background task crashed", exc_info=task.exception())
            self.crashed.set()
