"""`make chaos`: mixed requests on two workers a stage, under seeded faults."""

import argparse
import asyncio
import random
import re
import sys
import tempfile
import time
from collections import Counter
from contextlib import aclosing
from pathlib import Path

import httpx
from transformers.utils import logging

from tests.chaos.faults import KINDS, ROLES, Faults
from tests.chaos.workload import make_cases
from tests.support.checkpoints import build
from tests.support.processes import triptych_up
from tests.workers.backends import sglang_on_cpu
from triptych import AsyncClient, TriptychError

CLIENTS = 8
CANCELLING = 0.2


class Run:
    def __init__(self, client, cases, rng):
        self.counts = Counter()
        self.longest_pause = 0
        self._client = client
        self._cases = cases
        self._rng = rng
        self._turns = asyncio.Semaphore(CLIENTS)
        self._asking = set()

    async def start(self, count):
        """Returns as the last of them starts, so that a fault finds work in progress."""
        for _ in range(count):
            await self._turns.acquire()
            patience = self._rng.expovariate(3) if self._rng.random() < CANCELLING else None
            task = asyncio.create_task(self._ask(self._rng.choice(self._cases), patience))
            self._asking.add(task)

    async def finish(self):
        await asyncio.gather(*self._asking)

    async def _ask(self, case, patience):
        token_ids, last, outcome = [], time.monotonic(), "answered"
        try:
            # Half find their work cached, and half go through every stage.
            salt = self._rng.choice(["", str(self._rng.random())])
            stream = self._client.stream(case.messages, cache_salt=salt, **case.options)
            async with asyncio.timeout(patience), aclosing(stream):
                async for response in stream:
                    token_ids += [token.id for token in response.tokens]
                    self.longest_pause = max(self.longest_pause, time.monotonic() - last)
                    last = time.monotonic()
                    if patience and len(token_ids) > len(case.token_ids) // 2:
                        raise TimeoutError
        except TimeoutError:
            outcome = "cancelled"
        except TriptychError as error:
            outcome = "failed"
            print(f"failed: {error.code} {error}", flush=True)
        self.counts[outcome] += 1
        self.counts["wrong"] += not case.is_answered_by(token_ids, outcome == "answered")
        self._turns.release()


async def held(client):
    """Leases and rows, once they have had time to come back."""
    for _ in range(60):
        loads = [each.info.load for each in (await client.status()).workers]
        leases = sum(load.leases for load in loads)
        rows = sum(pool.used_rows for load in loads for pool in load.pools)
        if not leases + rows:
            break
        await asyncio.sleep(0.5)
    return leases, rows


def memory(up):
    sizes = {child: child.memory_full_info().pss / 1e6 for child in up.children()}
    [gateway] = [size for child, size in sizes.items() if child.cmdline()[-1] == "gateway"]
    return gateway, sum(sizes.values()) - gateway


async def chaos(up, model, arguments):
    rng = random.Random(arguments.seed)
    async with AsyncClient(up.address, timeout=600) as client:
        cases = await make_cases(model, client, rng, min(60, arguments.requests // 5))
        run, faults = Run(client, cases, rng), Faults(up, client, rng)
        share, warm_up = divmod(arguments.requests, arguments.faults + 2)
        await run.start(share + warm_up)
        await run.finish()
        before = memory(up)
        plan = [(ROLES[at % 3], KINDS[at % 5]) for at in range(arguments.faults)]
        rng.shuffle(plan)
        for role, kind in plan:
            await faults.prepare(role)
            await run.start(share // 2)
            await faults.strike(role, kind)
            await run.start(share - share // 2)
            print(f"{role}: {kind}; {dict(+run.counts)}; {run.longest_pause:.1f} s", flush=True)
        for role in ROLES:
            await faults.prepare(role)
        await run.start(share)
        await run.finish()
        leases, rows = await held(client)
    async with httpx.AsyncClient(trust_env=False) as http:
        metrics = (await http.get(f"{up.url}/metrics")).text
    retries = sum(map(float, re.findall(r"^triptych_retries_total\S* (\S+)", metrics, re.M)))
    after, counts = memory(up), run.counts
    report = {
        "Requests": f"{counts['answered']} answered, {counts['cancelled']} cancelled",
        "Faults": ", ".join(f"{count} {kind}s" for kind, count in sorted(faults.done.items())),
        "Restarts": up.log.read_text().count("restarting in"),
        "Attempts after the first": int(retries),
        "Wrong answers": counts["wrong"],
        "Failed requests": counts["failed"],
        "Leases held at the end": leases,
        "Blocks and rows held at the end": rows,
        "The gateway's memory, MB (PSS)": f"{before[0]:.0f} to {after[0]:.0f}",
        "The workers' memory, MB (PSS)": f"{before[1]:.0f} to {after[1]:.0f}",
        "Longest wait for a token, s": f"{run.longest_pause:.1f}",
    }
    print("\n".join(f"| {name} | {value} |" for name, value in report.items()))
    return counts["wrong"] + counts["failed"] + leases + rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", choices=["hf", "sglang"], default="hf")
    arguments, more = parser.parse_known_args()  # the rest go to `triptych up`
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    flags = ["--encoders=2", "--prefills=2", "--decoders=2", "--threads=1", "--kv-pool-tokens=1024"]
    environment = {}
    if arguments.backend == "sglang":
        flags += [*sglang_on_cpu.FLAGS, f"--sglang-python={sglang_on_cpu.python()}"]
        environment = sglang_on_cpu.environment()
    with tempfile.TemporaryDirectory() as name:
        model = build("qwen2_5_vl", Path(name, "model"))
        with triptych_up(Path(name), f"--model={model}", *flags, *more, **environment) as up:
            faulty = True
            try:
                faulty = asyncio.run(chaos(up.wait_until_ready(seconds=900), model, arguments))
            finally:
                if faulty:
                    print(up.log.read_text()[-20_000:], file=sys.stderr)
    sys.exit(bool(faulty))


main()
