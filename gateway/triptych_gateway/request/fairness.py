"""Keeps one caller's backlog in the gateway, where another caller's request can pass it.

A worker's queue knows no callers. So a named caller may have only a few steps' work on its way to
decode, and that is all of it that anyone else waits behind.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack

from triptych import v1 as pb
from triptych.rpc.admission import WaitingLine
from triptych_gateway.fleet.fleet import Fleet
from triptych_gateway.request.generation import PreparedRequest

PLACES = 240  # in a caller's window, for each worker
PLACES_PER_STEP = 64  # of prompt tokens
ANSWER_PLACES = 16  # however short its prompt, since it may wait for a place in decode's batch
MOST_PLACES = 80  # so that even the longest prompts keep three stages at work


class StartWindow:
    """The places that some prompts hold, from their turn until they have been read."""

    def __init__(self) -> None:
        self._taken = 0
        self._line = WaitingLine()

    async def enter(self, places: int, size: Callable[[], int], held: ExitStack) -> None:
        await self._line.wait(places, lambda: self._taken + places <= size())
        self._taken += places
        held.callback(self._leave, places)

    def _leave(self, places: int) -> None:
        self._taken -= places
        self._line.wake()


class FairStarts:
    """Each caller's windows: one for text, and one for images, which would hold that up."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._windows: defaultdict[tuple[str, bool], StartWindow] = defaultdict(StartWindow)

    async def wait_for_turn(self, prepared: PreparedRequest, held: ExitStack) -> None:
        """The turn lasts until `held` is closed."""
        prompt, fleet = prepared.prompt, self._fleet
        if not prompt.caller:
            return
        stages = [pb.STAGE_PREFILL, pb.STAGE_ENCODER] if prompt.images else [pb.STAGE_PREFILL]
        prefills = [each.info.capabilities for each in fleet.healthy(pb.STAGE_PREFILL)]
        steps = len(prompt.token_ids) / max([1, *(each.step_tokens for each in prefills)])
        least = ANSWER_PLACES if pb.STAGE_DECODE in fleet.stages else 1
        await self._windows[prompt.caller, bool(prompt.images)].enter(
            min(max(least, math.ceil(steps * PLACES_PER_STEP)), MOST_PLACES),
            lambda: PLACES * max(1, *map(fleet.count_healthy, stages)),
            held,
        )
