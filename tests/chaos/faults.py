"""Harms the workers of a `triptych up`, one of each stage at a time. `up` restarts them."""

import asyncio
import random
import signal
from collections import Counter

from tests.support.processes import signal_all
from triptych.protocol.names import stage_name

ROLES = ("encoder", "prefill", "decode")
# Shorter and longer than it takes the gateway to notice.
FREEZES = {"short freeze": 2, "long freeze": 12}
KINDS = ("kill", "drain", "long freeze", "kill", "short freeze")


class Faults:
    def __init__(self, up, client, rng: random.Random):
        self.done = Counter()
        self._up = up
        self._client = client
        self._rng = rng
        self._healing = {}  # by role

    async def prepare(self, role):
        """Returns once both of the stage's workers are healthy."""
        if role in self._healing:
            await self._healing.pop(role)

    async def strike(self, role, kind):
        """Prefers the worker that holds the most requests."""
        workers = await self._workers(role)
        self._rng.shuffle(workers)
        victim = max(workers, key=lambda each: each.info.load.active_requests)
        [process] = [child for child in self._up.children() if child.pid == victim.info.pid]
        if kind in FREEZES:
            signal_all(process, signal.SIGSTOP)
        else:
            process.send_signal(signal.SIGKILL if kind == "kill" else signal.SIGTERM)
        self.done[kind] += 1
        self._healing[role] = asyncio.create_task(self._heal(role, kind, process))

    async def _heal(self, role, kind, process):
        if kind in FREEZES:
            await asyncio.sleep(FREEZES[kind])
            signal_all(process, signal.SIGCONT)
        async with asyncio.timeout(600):
            while True:
                await asyncio.sleep(0.5)
                workers = await self._workers(role)
                is_back = kind in FREEZES or all(each.info.pid != process.pid for each in workers)
                if is_back and all(each.healthy for each in workers):
                    return

    async def _workers(self, role):
        status = await self._client.status()
        return [each for each in status.workers if stage_name(each.role) == role]
