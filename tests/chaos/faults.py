"""Harms the workers of a `triptych up`, one of each stage at a time. `up` restarts them."""

import asyncio
import random
import signal
from collections import Counter
from contextlib import asynccontextmanager, suppress

import psutil

from tests.support.processes import signal_all
from tests.support.stack import eventually
from triptych.protocol.names import stage_name
from triptych_gateway.fleet.replica import REFRESH_SECONDS

ROLES = ("encoder", "prefill", "decode")
# Shorter and longer than it takes the gateway to notice.
FREEZES = {"short freeze": 2, "long freeze": 12}
KINDS = ("kill", "drain", "long freeze", "kill", "short freeze")
# A departure takes a worker out of DNS for a while. A replacement also drains it, as a rolling
# update does, and a new process joins.
MID_ENCODE = "mid-encode departure"
DNS_FAULTS = (
    ("prefill", MID_ENCODE),
    ("encoder", "replacement"),
    ("decode", "departure"),
    ("prefill", "replacement"),
    ("encoder", "departure"),
    ("decode", "replacement"),
    ("prefill", "departure"),
)
READER_KILL = "reader kill"
SIGNALS = {"kill": signal.SIGKILL, "drain": signal.SIGTERM, "replacement": signal.SIGTERM}
# The gateway takes one refresh to miss a worker, and one more to close its channel.
ABSENCE_SECONDS = 2 * REFRESH_SECONDS + 1


def plan_faults(count, dns_count, rng: random.Random):
    """Pairs of a role and a kind of fault."""
    plan = [(ROLES[at % len(ROLES)], KINDS[at % len(KINDS)]) for at in range(count)]
    plan += [DNS_FAULTS[at % len(DNS_FAULTS)] for at in range(dns_count)]
    plan += [("encoder", READER_KILL)] * (1 + count // 10)
    rng.shuffle(plan)
    return plan


class Faults:
    def __init__(self, up, hosts, client, rng: random.Random):
        self.done = Counter()
        self.must_move_requests = False  # off a worker that has left DNS
        self._up = up
        self._hosts = hosts
        self._client = client
        self._rng = rng
        self._healing = {}  # by role

    async def prepare(self, *roles):
        """Returns once both workers of each of these stages are healthy."""
        for role in roles:
            if role in self._healing:
                await self._healing.pop(role)

    async def strike(self, role, kind):
        """Prefers the worker that holds the most requests."""
        workers = await self._workers(role)
        self._rng.shuffle(workers)
        victim = max(workers, key=lambda each: each.info.load.active_requests)
        if kind in ("departure", "replacement"):
            self._hosts.leave(victim.address)
        process = self._process(victim)
        if kind in FREEZES:
            signal_all(process, signal.SIGSTOP)
        elif kind in SIGNALS:
            process.send_signal(SIGNALS[kind])
        self.done[kind] += 1
        self._healing[role] = asyncio.create_task(self._heal(role, kind, victim, process))

    async def kill_readers(self, start_work):
        """All of the encoders' readers, once one has been at work for a while."""
        # First, since a frozen worker can delay this until the work is over.
        encoders = [self._process(each) for each in await self._workers("encoder")]

        def readers():
            return [each for encoder in encoders for each in encoder.children()]

        def worked():
            """By reader, since one that has been idle may end at any time."""
            seconds = Counter()
            for each in readers():
                with suppress(psutil.NoSuchProcess):
                    seconds[each.pid] = each.cpu_times().user
            return seconds

        before = worked()
        starting = asyncio.create_task(start_work())
        await eventually(lambda: (worked() - before).total() > 0.5, seconds=120)
        for reader in readers():
            reader.kill()
        await starting
        self.done[READER_KILL] += 1

    @asynccontextmanager
    async def drain_gateway(self, gateway):
        """The block's requests are held up at decode until the gateway has been told to stop."""
        decoders = [self._process(each) for each in await self._workers("decode")]
        for process in decoders:
            signal_all(process, signal.SIGSTOP)
        try:
            yield
            await asyncio.sleep(1)
            gateway.send_signal(signal.SIGTERM)
            await asyncio.sleep(1)
        finally:
            for process in decoders:
                signal_all(process, signal.SIGCONT)
        self.done["gateway drain"] += 1

    @asynccontextmanager
    async def departure_in_mid_encode(self):
        """The block's requests choose a prefill worker, which leaves while they await an encoder.

        Both workers leave, since nothing shows which one was chosen. No other request may be
        running, or the gateway would keep its worker until it had ended.
        """
        victims = await self._workers("prefill")
        encoders = [self._process(each) for each in await self._workers("encoder")]
        # A worker that encodes for itself is in use while it does, and so is kept.
        self.must_move_requests = victims[0].info.pid not in [each.pid for each in encoders]
        for process in encoders:  # for less time than it takes the gateway to give them up
            signal_all(process, signal.SIGSTOP)
        try:
            yield
            await asyncio.sleep(1)
            for victim in victims:
                self._hosts.leave(victim.address)
            await asyncio.sleep(ABSENCE_SECONDS)
        finally:
            for process in encoders:
                signal_all(process, signal.SIGCONT)
        self.done[MID_ENCODE] += 1
        for victim in victims:
            self._hosts.join(victim.address)
        self._healing["prefill"] = asyncio.create_task(self._until_healthy("prefill"))

    async def _heal(self, role, kind, victim, process):
        if kind in FREEZES:
            await asyncio.sleep(FREEZES[kind])
            signal_all(process, signal.SIGCONT)
        elif kind in ("departure", "replacement"):
            await asyncio.sleep(ABSENCE_SECONDS)
            self._hosts.join(victim.address)
        await self._until_healthy(role, ended_pid=process.pid if kind in SIGNALS else None)

    async def _until_healthy(self, role, ended_pid=None):
        async with asyncio.timeout(600):
            while True:
                await asyncio.sleep(0.5)
                workers = await self._workers(role)
                if all(each.healthy and each.info.pid != ended_pid for each in workers):
                    return

    async def _workers(self, role):
        status = await self._client.status()
        return [each for each in status.workers if stage_name(each.role) == role]

    def _process(self, worker):
        [process] = [child for child in self._up.children() if child.pid == worker.info.pid]
        return process
