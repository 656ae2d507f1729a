"""The four services in the test's own process, over real gRPC and real NIXL."""

import asyncio
import threading
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import grpc
import httpx
import pytest

from tests.support.runners import DEVICE
from triptych import AsyncClient
from triptych import settings as kinds
from triptych import v1 as pb
from triptych.rpc.calls import open_channel
from triptych_cli.launch import combined
from triptych_decode import service as decode_service
from triptych_encoder import service as encoder_service
from triptych_gateway import service as gateway_service
from triptych_prefill import service as prefill_service

SERVICES = {
    "encoder": (encoder_service, kinds.EncoderSettings),
    "prefill": (prefill_service, kinds.PrefillSettings),
    "decode": (decode_service, kinds.DecodeSettings),
    "worker": (combined, kinds.CombinedSettings),
    "gateway": (gateway_service, kinds.GatewaySettings),
}
TLS = httpx.create_ssl_context()  # once, since loading the authorities is slow
WORKERS = ("encoder", "prefill", "decode")
ROLES = {role[0]: role for role in WORKERS}
DEFAULTS = {
    "port": 0,
    "http_port": 0,
    "grpc_port": 0,
    "drain_seconds": 0,
    "stream_interval_seconds": 0,  # many tests act in mid-answer, and a tiny model's is soon over
    "device": str(DEVICE),
    "dtype": "float32",
    "threads": 1,
    # On a GPU, where several stacks live at once.
    "kv_memory_fraction": 0.002,
    "embedding_memory_fraction": 0.001,
}


def serve(role, model, **options):
    """Each service takes the options that it has."""
    service, kind = SERVICES[role]
    options = {"model": model} | DEFAULTS | options
    return service.serve(kind(**{key: options[key] for key in options if key in kind.model_fields}))


@dataclass
class Stack:
    model: str
    prefill: object
    gateway: object
    client: AsyncClient
    http: httpx.AsyncClient
    channels: dict
    encoder: object = None
    decode: object = None

    @property
    def roles(self):
        return [role for role in WORKERS if getattr(self, role)]

    def stub(self, role, service=None):
        return getattr(pb, f"{service or role.title()}ServiceStub")(self.channels[role])

    def held(self, *roles):
        """Requests, leases and rows that these workers, or all, still hold."""
        loads = [getattr(self, role).describe().load for role in roles or self.roles]
        return sum(
            load.active_requests
            + load.waiting_requests
            + load.leases
            + sum(pool.used_rows for pool in load.pools)
            for load in loads
        )

    async def clear_caches(self):
        for role in self.roles:
            await self.stub(role, "Worker").ClearCache(pb.ClearCacheRequest())

    async def until_unhealthy(self):
        """Returns the problem. Unlike `/status`, `/health` makes the gateway ask no worker."""
        async with asyncio.timeout(30):
            while (health := await self.http.get("/health")).is_success:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        return health.json()["problem"]

    async def assert_nothing_held(self):
        await eventually(lambda: self.held() == 0)


@asynccontextmanager
async def running_stack(model, running=None, topology="e+p+d", **options):
    """An option named after a role is for that service alone. `running` has workers to reuse."""
    async with AsyncExitStack() as held:

        async def start(role, **more):
            own = {"model": model} | options | more | options.get(role, {})
            return await held.enter_async_context(serve(role, **own))

        services = {}
        for stages in topology.split("+"):
            name = ROLES.get(stages, "worker")
            worker = (running or {}).get(name) or await start(name, stages=stages)
            services |= {ROLES[letter]: worker for letter in stages}
        addresses = {f"{role}_addresses": [each.server.address] for role, each in services.items()}
        services["gateway"] = gateway = await start("gateway", **addresses)
        client = await held.enter_async_context(
            AsyncClient(gateway.server.address, api_key=options.get("api_key"))
        )
        http = httpx.AsyncClient(base_url=gateway.url, timeout=60, trust_env=False, verify=TLS)
        channels = {
            role: await held.enter_async_context(open_channel(each.server.address))
            for role, each in services.items()
        }
        await wait_for_workers(client, len(addresses))
        await held.enter_async_context(http)
        yield Stack(model, **services, client=client, http=http, channels=channels)


def beside(stack, **options):
    """Another gateway on the same workers."""
    workers = {role: getattr(stack, role) for role in stack.roles}
    topology = "+".join(role[0] for role in workers)
    return running_stack(stack.model, running=workers, topology=topology, **options)


@asynccontextmanager
async def fleet(model, counts, topology="e+p+d", **options):
    """Several workers in each role, as lists."""
    async with AsyncExitStack() as held:
        workers = {}
        for stages, count in zip(topology.split("+"), counts, strict=True):
            name = ROLES.get(stages, "worker")
            services = [serve(name, model, stages=stages, **options) for _ in range(count)]
            started = [await held.enter_async_context(each) for each in services]
            workers |= {ROLES[letter]: started for letter in stages}
        addresses = {
            f"{role}_addresses": [each.server.address for each in workers[role]] for role in workers
        }
        gateway = await held.enter_async_context(serve("gateway", model, **addresses, **options))
        client = await held.enter_async_context(AsyncClient(gateway.server.address))
        await wait_for_workers(client, sum(map(len, workers.values())))
        yield SimpleNamespace(model=model, client=client, gateway=gateway, **workers)


async def wait_for_workers(client, count):
    async with asyncio.timeout(30):
        while len((await client.status()).workers) < count:  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def eventually(condition, seconds=20):
    async with asyncio.timeout(seconds):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def assert_unused(load):
    """Of a worker that has counted nothing and holds nothing, not even in a cache."""
    sizes = [pb.PoolUsage(name=pool.name, total_rows=pool.total_rows) for pool in load.pools]
    backlogs = [pb.Backlog(stage=backlog.stage) for backlog in load.backlogs]
    assert load == pb.Load(pools=sizes, backlogs=backlogs, work=pb.Work())


async def busy_one(workers):
    await eventually(lambda: any(each.describe().load.active_requests for each in workers))
    return next(each for each in workers if each.describe().load.active_requests)


def crash(worker):
    """Its connections close with no warning."""
    return worker.server._grpc.stop(grace=None)


@contextmanager
def paused(thread, stuck=False):
    """Keeps a worker's thread from starting anything new. Unless stuck, it still looks busy."""

    def wait():
        while not resume.wait(None if stuck else 0.05):
            pass

    resume = threading.Event()
    thread.submit(wait)
    try:
        yield
    finally:
        resume.set()


@contextmanager
def refused(code, cause):
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        yield
    assert raised.value.code().name == code, raised.value.details()
    assert cause in raised.value.details()
