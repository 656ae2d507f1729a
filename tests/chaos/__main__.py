"""`make chaos`: mixed requests on two workers a stage, under seeded faults."""

import argparse
import asyncio
import random
import re
import sys
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack, ExitStack, aclosing
from pathlib import Path

import httpx
from transformers.utils import logging

from tests.chaos.faults import DNS_FAULTS, MID_ENCODE, READER_KILL, ROLES, Faults, plan_faults
from tests.chaos.gateway import Gateway, gateway_with_hosts
from tests.chaos.workload import ADMIN_KEY, CALLERS, make_cases, make_slow_document, save_adapters
from tests.support.adapters import lora_modules
from tests.support.checkpoints import build
from tests.support.processes import is_gone, triptych_up
from tests.support.stack import eventually
from tests.workers.backends import sglang_on_cpu
from triptych import AsyncClient, TriptychError

CLIENTS = 8
CANCELLING = 0.2
LEFT_THE_FLEET = "it has left the fleet"  # the reason in the gateway's log, when it tries again


class Run:
    def __init__(self, callers, cases, slow_document, rng):
        self.counts = Counter()
        self.longest_pause = 0
        self._callers = callers
        self._cases = cases
        self._slow_document = slow_document
        self._rng = rng
        self._turns = asyncio.Semaphore(CLIENTS)
        self._asking = set()

    async def start(self, count):
        """Returns as the last of them starts, so that a fault finds work in progress."""
        for _ in range(count):
            await self._turns.acquire()
            patience = self._rng.expovariate(3) if self._rng.random() < CANCELLING else None
            # Half find their work cached, and half go through every stage.
            salt = self._rng.choice(["", str(self._rng.random())])
            self._ask_soon(self._rng.choice(self._cases), salt, patience)

    async def start_encodes(self, count):
        """Starts requests that all need an encoder, and are never cancelled."""
        with_images = [case for case in self._cases if case.has_images]
        for case in self._rng.choices(with_images, k=count):
            await self._turns.acquire()
            self._ask_soon(case, str(self._rng.random()), patience=None)

    async def start_slow_documents(self, count):
        for _ in range(count):
            await self._turns.acquire()
            self._ask_soon(self._slow_document, str(self._rng.random()), patience=None)

    async def finish(self):
        await asyncio.gather(*self._asking)

    def _ask_soon(self, case, salt, patience):
        self._asking.add(asyncio.create_task(self._ask(case, salt, patience)))

    async def _ask(self, case, salt, patience):
        token_ids, last, outcome = [], time.monotonic(), "answered"
        try:
            stream = self._rng.choice(self._callers).stream(
                case.messages, cache_salt=salt, **case.options
            )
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


def memory(up, gateway):
    """The gateway's, and the workers'."""
    workers = [
        child for child in up.children() if not is_gone(child) and child.cmdline()[-1] != "gateway"
    ]
    return [
        sum(process.memory_full_info().pss for process in processes) / 1e6
        for processes in ([gateway.process], workers)
    ]


async def send_under_fault(run, faults, role, kind, count):
    before = min(count // 2, CLIENTS) if kind == MID_ENCODE else count // 2
    if kind == MID_ENCODE:
        await faults.prepare(*ROLES)
        await run.finish()
        async with faults.departure_in_mid_encode():
            await run.start_encodes(before)
    elif kind == READER_KILL:
        await faults.prepare(role)
        await run.start(before)
        await faults.kill_readers(lambda: run.start_slow_documents(2))
    else:
        await faults.prepare(role)
        await run.start(before)
        await faults.strike(role, kind)
    await run.start(count - before)


def serving_flags(adapters, folder):
    """Half of the adapters are left for `chaos` to load."""
    (folder / "keys.toml").write_text("".join(f'[{name}]\nkey = "{name}"\n' for name in CALLERS))
    flags = [f"--api-key={ADMIN_KEY}", f"--api-keys={folder / 'keys.toml'}"]
    flags += [f"--allowed-lora-path={folder}", "--max-loras=4", "--max-cpu-loras=8"]
    return flags + [f"--lora-modules={each}" for each in lora_modules(adapters)[::2]]


async def chaos(up, gateway, model, adapters, arguments):
    rng = random.Random(arguments.seed)
    async with AsyncExitStack() as clients:
        client, *callers = [
            await clients.enter_async_context(
                AsyncClient(gateway.address, api_key=key, timeout=600)
            )
            for key in (ADMIN_KEY, *CALLERS)
        ]
        for name in list(adapters)[1::2]:
            await client.load_lora_adapter(name, name)
        cases = await make_cases(model, adapters, client, rng, min(68, arguments.requests // 5))
        run = Run(callers, cases, await make_slow_document(client), rng)
        faults = Faults(up, gateway.hosts, client, rng)
        plan = plan_faults(arguments.faults, arguments.dns_faults, rng)
        share, warm_up = divmod(arguments.requests, len(plan) + 2)
        await run.start(share + warm_up)
        await run.finish()
        before = memory(up, gateway)
        for role, kind in plan:
            await send_under_fault(run, faults, role, kind, share)
            print(f"{role}: {kind}; {dict(+run.counts)}; {run.longest_pause:.1f} s", flush=True)
        await faults.prepare(*ROLES)
        await run.start(share)
        await run.finish()
        leases, rows = await held(client)
        async with httpx.AsyncClient(headers={"x-api-key": ADMIN_KEY}, trust_env=False) as http:
            metrics = (await http.get(f"{gateway.url}/metrics")).text
        after, counts = memory(up, gateway), run.counts
        async with faults.drain_gateway(gateway.process):
            await run.start_encodes(CLIENTS)
        await run.finish()
        await eventually(lambda: is_gone(gateway.process), seconds=60)
    retries = sum(map(float, re.findall(r"^triptych_retries_total\S* (\S+)", metrics, re.M)))
    moved = gateway.log.read_text().count(LEFT_THE_FLEET)
    report = {
        "Requests": f"{counts['answered']} answered, {counts['cancelled']} cancelled",
        "Faults": ", ".join(f"{count} {kind}s" for kind, count in sorted(faults.done.items())),
        "Restarts": up.log.read_text().count("restarting in"),
        "Attempts after the first": int(retries),
        "Of those, from a worker that had left DNS": moved,
        "Wrong answers": counts["wrong"],
        "Failed requests": counts["failed"],
        "Leases held at the end": leases,
        "Blocks and rows held at the end": rows,
        "The gateway's memory, MB (PSS)": f"{before[0]:.0f} to {after[0]:.0f}",
        "The workers' memory, MB (PSS)": f"{before[1]:.0f} to {after[1]:.0f}",
        "Longest wait for a token, s": f"{run.longest_pause:.1f}",
    }
    print("\n".join(f"| {name} | {value} |" for name, value in report.items()))
    assert moved or not faults.must_move_requests, f"the {MID_ENCODE} met no request"
    return counts["wrong"] + counts["failed"] + leases + rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--dns-faults", type=int, default=len(DNS_FAULTS))
    parser.add_argument("--adapters", type=int, default=16)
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
    with ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        model = build("qwen2_5_vl", folder / "model")
        adapters = save_adapters(model, folder, arguments.adapters)
        flags += [f"--model={model}", *serving_flags(adapters, folder), *more]
        up = running.enter_context(triptych_up(folder, *flags, **environment))
        faulty = True
        try:
            gateway = Gateway.of(up.wait_until_ready(seconds=900))
            if arguments.dns_faults:
                gateway = running.enter_context(gateway_with_hosts(up, folder))
            faulty = asyncio.run(chaos(up, gateway, model, adapters, arguments))
        finally:
            if faulty:
                for log in folder.glob("*.log"):
                    print(log.read_text()[-20_000:], file=sys.stderr)
    sys.exit(bool(faulty))


main()
