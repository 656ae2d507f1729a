"""Gateways in front of one fleet route by each other's load too."""

import asyncio

import pytest

from tests.support.pictures import photo
from tests.support.stack import WORKERS, eventually, fleet, paused, serve, wait_for_workers
from triptych import AsyncClient


@pytest.mark.parametrize("role", WORKERS)
async def test_a_worker_that_another_gateway_has_filled_is_passed_over(stack, role):
    async with fleet(stack.model, [1 + (each == role) for each in WORKERS]) as ours:
        full, free = getattr(ours, role)
        addresses = {
            f"{each}_addresses": [getattr(ours, each)[0].server.address] for each in WORKERS
        }

        def load_as_seen():
            replicas = ours.gateway.fleet.replicas()
            return next(each.load for each in replicas if each.address == full.server.address)

        def asking(client, at):
            picture = photo(size=(56, 56)).rotate(at)
            return client.generate("Hi", images=[picture], cache_salt=str(at), max_tokens=4)

        async with (
            serve("gateway", stack.model, **addresses) as other,
            AsyncClient(other.server.address) as others_client,
        ):
            await wait_for_workers(others_client, 3)
            with paused(full.device.thread):
                stuck = asyncio.gather(*(asking(others_client, at) for at in range(3)))
                await eventually(lambda: load_as_seen() == 3)
                async with asyncio.timeout(20):  # one sent to the full worker would never end
                    for at in range(3, 9):
                        await asking(ours.client, at)
            await stuck
        assert free.describe().load.batches >= 6
        await eventually(lambda: load_as_seen() == 0)
