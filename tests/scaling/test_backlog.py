"""`triptych_backlog_seconds` names the stage that is behind, and no stage that waits for it."""

import asyncio
from contextlib import AsyncExitStack

import httpx
import pytest

from tests.scaling.loads import ask, assert_backlog_names, backlogs, heavy_on
from tests.support.pictures import photo
from tests.support.stack import WORKERS, eventually, paused, running_stack, serve
from triptych import message
from triptych.workers.rates import MEMORY_SECONDS, RecentRate

AT_REST = dict.fromkeys(WORKERS, 0)


def picture(number):
    return [message("user", "What?", [photo(size=(112, 112)).rotate(number)])]


@pytest.mark.parametrize("stage", WORKERS)
async def test_it_names_the_stage_that_a_load_leans_on(stack, stage):
    await assert_backlog_names(stack, stage, callers=8)


@pytest.fixture(scope="module")
async def tight(shared_stack):
    """Its pools hold a few requests each, so a stage that stops blocks those before it."""
    pools = {"embedding_pool_tokens": 64, "kv_pool_tokens": 512, "max_batch_size": 4}
    async with running_stack(shared_stack.model, **pools) as stack:
        await ask(stack.client, picture(0), 4)  # gives each stage a rate
        yield stack


@pytest.mark.parametrize("stage", WORKERS)
async def test_a_stage_that_stops_is_the_only_one_with_a_backlog(tight, stage):
    def is_blocked():
        """The queue has reached back to the encoder, and no other stage can do anything."""
        return tight.encoder.describe().load.waiting_requests > 2

    async def stages_behind():
        return [name for name, seconds in (await backlogs(tight.http)).items() if seconds]

    with paused(getattr(tight, stage).device.thread):
        asking = asyncio.gather(*(ask(tight.client, picture(at), 4) for at in range(24)))
        await eventually(is_blocked)
        async with asyncio.timeout(20):
            while await stages_behind() != [stage]:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        assert is_blocked()
    await asking
    await tight.assert_nothing_held()
    assert await backlogs(tight.http) == AT_REST


async def test_it_is_the_whole_fleets_and_falls_as_workers_are_added(stack):
    """The second gateway sends nothing, and knows of one more prefill worker."""
    await ask(stack.client, *heavy_on("prefill"))
    async with AsyncExitStack() as held:
        spare = await held.enter_async_context(serve("prefill", stack.model))
        addresses = {f"{each}_addresses": [getattr(stack, each).server.address] for each in WORKERS}
        addresses["prefill_addresses"].append(spare.server.address)
        gateway = await held.enter_async_context(serve("gateway", stack.model, **addresses))
        http = await held.enter_async_context(httpx.AsyncClient(base_url=gateway.url))
        await eventually(lambda: sum(not each.problem for each in gateway.fleet.replicas()) == 4)
        with paused(stack.prefill.device.thread):
            asking = asyncio.gather(*(ask(stack.client, *heavy_on("prefill")) for _ in range(4)))
            scheduler = stack.prefill.stages[0]._engine.scheduler
            await eventually(lambda: len(scheduler.admitted) + len(scheduler.waiting) == 4)
            await asyncio.sleep(0.1)  # for the scheduler to plan the steps that it can
            of_one, of_two = await backlogs(stack.http), await backlogs(http)
        await asking
    assert of_two["prefill"] == pytest.approx(of_one["prefill"] / 2)
    assert of_two["prefill"] > 0


def test_a_rate_follows_recent_work_and_outlasts_a_rest():
    rate = RecentRate()
    assert rate.update(0, 3) == 0
    assert rate.update(1000, 10) == rate.update(1000, 10) == 100
    seconds = 5 * MEMORY_SECONDS
    assert rate.update(1000 + 20 * seconds, 10 + seconds) == pytest.approx(20, rel=0.01)
