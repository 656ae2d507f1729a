"""Runs coroutines side by side, and leaves none of them behind."""

import asyncio
import logging
from collections.abc import Awaitable, Coroutine, Iterable
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


async def all_of(work: Iterable[Awaitable[Result]]) -> list[Result]:
    """Every result, or the first error once the rest have been cancelled and have ended."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _end(tasks)


async def first_of(work: Iterable[Awaitable[Any]]) -> None:
    """Until one ends, and raises its error if it has one."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task.done()).result()
    finally:
        await _end(tasks)


async def _end(tasks: list[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    tasks.clear()  # a task's error refers to the frame that holds this list, which is a cycle


class BackgroundTasks:
    """The loops and clean-ups that a service runs beside its calls.

    A task that raises sets `crashed`, because a service without its loops must not look alive.
    """

    def __init__(self) -> None:
        self.crashed = asyncio.Event()
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._ended)
        return task

    def spawn_isolated(
        self, work: Coroutine[Any, Any, Any], context: Context | None = None
    ) -> asyncio.Task[Any]:
        """For one request's or one peer's work, whose error is logged and ends nothing else."""
        task = asyncio.create_task(work, context=context)
        self._running.add(task)
        task.add_done_callback(partial(self._ended, is_vital=False))
        return task

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _ended(self, task: asyncio.Task[Any], is_vital: bool = True) -> None:
        self._running.remove(task)
        if not task.cancelled() and task.exception():
            logger.error("a background task crashed", exc_info=task.exception())
            if is_vital:
                self.crashed.set()
