"""Worker processes that come and go as a Kubernetes Deployment's pods do, behind a gateway."""

import asyncio
from contextlib import ExitStack, asynccontextmanager
from types import SimpleNamespace

import httpx

from tests.support.stack import WORKERS, eventually, serve
from tests.support.workers import WorkerProcess
from triptych import AsyncClient
from triptych import v1 as pb
from triptych_gateway.fleet.discovery import Discovery


class Pods(ExitStack):
    """Stands in for the headless Services: a pod is in DNS from when it is ready until SIGTERM."""

    def __init__(self, folder, monkeypatch):
        super().__init__()
        self.ready = {role: [] for role in WORKERS}
        self._folder = folder

        async def look_up(discovery):
            stages = {role: pb.Stage.Value(f"STAGE_{role.upper()}") for role in WORKERS}
            return {
                (stages[role], pod.server.address) for role in WORKERS for pod in self.ready[role]
            }

        monkeypatch.setattr(Discovery, "look_up", look_up)

    async def start(self, role, model, *flags, **environment):
        pod = self.enter_context(WorkerProcess(role, model, self._folder, *flags, **environment))
        self.ready[role].append(await asyncio.to_thread(pod.wait_until_ready))
        return pod

    async def stop(self, role, pod):
        self.ready[role].remove(pod)
        pod.process.terminate()
        assert await asyncio.to_thread(pod.process.wait, 60) == 0, pod.log.read_text()


@asynccontextmanager
async def gateway_for(model, **options):
    async with (
        serve("gateway", model, **options) as gateway,
        AsyncClient(gateway.server.address) as client,
        httpx.AsyncClient(base_url=gateway.url, trust_env=False) as http,
    ):
        await eventually(lambda: not gateway.fleet.problem())
        yield SimpleNamespace(url=gateway.url, fleet=gateway.fleet, client=client, http=http)
