"""A fleet changes its release or its model under load, and loses no request."""

import asyncio
import os
from contextlib import AsyncExitStack, ExitStack

import kubernetes_validate
import pytest

from tests.scaling.autoscaler import manifests
from tests.scaling.loads import ask, under_load
from tests.scaling.pods import Pods, gateway_for
from tests.support.pictures import photo
from tests.support.processes import by_module
from tests.support.reference import reference_for
from tests.support.stack import WORKERS, eventually, paused, serve
from tests.support.workers import WorkerProcess
from triptych import AsyncClient, message
from triptych.rpc.addresses import free_port

CAT = [message("user", "What is this?", [photo("chelsea")])]


async def answered(answers, more=8):
    count = len(answers)
    await eventually(lambda: len(answers) >= count + more, 60)


@pytest.mark.system
async def test_two_releases_run_side_by_side_and_are_never_paired(stack, released, tmp_path):
    """Each gateway is given every worker, as in one Service."""
    with ExitStack() as held:
        old = held.enter_context(WorkerProcess("worker", stack.model, tmp_path, **released))
        await asyncio.to_thread(old.wait_until_ready)
        addresses = {
            f"{role}_addresses": f"{old.server.address},{getattr(stack, role).server.address}"
            for role in WORKERS
        }
        port = free_port("127.0.0.1")
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in addresses.items()]
        flags += [f"--model={stack.model}", f"--grpc-port={port}", "--http-port=0"]
        process = await asyncio.create_subprocess_exec(
            *by_module(), "gateway", *flags, env=os.environ | released
        )
        held.callback(process.kill)
        async with (
            gateway_for(stack.model, **addresses) as new,
            AsyncClient(f"127.0.0.1:{port}") as old_client,
        ):
            await asyncio.wait_for(old_client._transport._channel.channel_ready(), 60)
            async with under_load(new.client, (CAT, 8), callers=2) as new_answers:
                await answered(new_answers)
                assert not old.describe().load.batches
                async with under_load(old_client, (CAT, 8), callers=2) as old_answers:
                    await answered(old_answers)
                used = {
                    each.address for each in (await old_client.status()).workers if each.healthy
                }
                assert used == {old.server.address}
                problems = {each.problem for each in (await new.client.status()).workers}
                assert any("its protocol version is 1" in each for each in problems)
                old.process.terminate()
                await answered(new_answers)
    assert len({tuple(answer.token_ids) for answer in old_answers + new_answers}) == 1
    reference_for(stack.model).assert_parity(new_answers[0], CAT, 8, min_new_tokens=8)


async def start_worker(held, pods, role, model):
    """Returns what drains and stops it."""
    running = await held.enter_async_context(AsyncExitStack())
    worker = await running.enter_async_context(serve(role, model, drain_seconds=30))
    pods.ready[role].append(worker)
    return worker, running.aclose


@pytest.fixture
def pods(tmp_path, monkeypatch):
    monkeypatch.setattr("triptych_gateway.fleet.fleet.REFRESH_SECONDS", 0.05)
    monkeypatch.setattr("triptych.workers.worker.QUIET_SECONDS", 0.3)
    return Pods(tmp_path, monkeypatch)


def assert_each_from_one_model(answers, models):
    """Returns the models that answered."""
    by_tokens = {}
    for model in models:
        reference = reference_for(model)
        tokens, _ = reference.generate(reference.inputs(CAT), 8, min_new_tokens=8)
        by_tokens[tuple(tokens)] = model
    assert len(by_tokens) == len(models)
    return {by_tokens[tuple(answer.token_ids)] for answer in answers}


@pytest.mark.parametrize("order", [WORKERS, WORKERS[::-1]])
async def test_a_retrained_model_replaces_each_stages_only_worker(tiny, pods, order):
    """The worst case: between the first change and the last, neither model has every stage."""
    models = tiny("qwen2_5_vl"), tiny("qwen2_5_vl", 1)
    async with AsyncExitStack() as held:
        old = {role: await start_worker(held, pods, role, models[0]) for role in WORKERS}
        gateway = await held.enter_async_context(gateway_for(models[0], allowed_weights="*"))
        async with under_load(gateway.client, (CAT, 8), callers=4) as answers:
            await answered(answers)
            for role in order:
                worker, stop = old[role]
                await stop()
                pods.ready[role].remove(worker)
                await start_worker(held, pods, role, models[1])
            await answered(answers)
    assert assert_each_from_one_model(answers, models) == set(models)


async def test_no_answer_begins_on_a_model_whose_decode_has_left(tiny, pods):
    old_model, new_model = tiny("qwen2_5_vl"), tiny("qwen2_5_vl", 1)
    async with AsyncExitStack() as held:
        old = {role: await start_worker(held, pods, role, old_model) for role in WORKERS}
        gateway = await held.enter_async_context(gateway_for(old_model, allowed_weights="*"))
        (prefill, _), (_, stop_decode) = old["prefill"], old["decode"]
        with paused(prefill.device.thread):
            asking = asyncio.create_task(ask(gateway.client, CAT, 8))
            await eventually(lambda: prefill.describe().load.active_requests)
            for role in WORKERS:
                await start_worker(held, pods, role, new_model)
            await stop_decode()
        answer = await asking
    assert assert_each_from_one_model([answer], [old_model, new_model]) == {new_model}


@pytest.mark.parametrize("other", [("qwen3_vl", 0), ("qwen2_5_vl", 1)])
async def test_another_model_comes_in_with_a_gateway_of_its_own(tiny, pods, other):
    models = tiny("qwen2_5_vl"), tiny(*other)
    async with AsyncExitStack() as held:
        old = [await start_worker(held, pods, role, models[0]) for role in WORKERS]
        old_gateway = await held.enter_async_context(gateway_for(models[0]))
        async with under_load(old_gateway.client, (CAT, 8), callers=2) as old_answers:
            for role in WORKERS:
                await start_worker(held, pods, role, models[1])
            new_gateway = await held.enter_async_context(gateway_for(models[1]))
            await answered(old_answers)
        async with under_load(new_gateway.client, (CAT, 8), callers=2) as new_answers:
            await answered(new_answers)
            await asyncio.gather(*(stop() for _, stop in old))
            await answered(new_answers)
    assert assert_each_from_one_model(old_answers, models) == {models[0]}
    assert assert_each_from_one_model(new_answers, models) == {models[1]}


def test_the_bridge_joins_the_stacks_services_and_replaces_none_of_its_objects():
    def by_name(folder):
        return {(each["kind"], each["metadata"]["name"]): each for each in manifests(folder)}

    ours, bridge = by_name("kubernetes"), by_name("kubernetes-upgrade")
    assert not ours.keys() & bridge.keys()
    assert sorted(kind for kind, _ in bridge) == ["ConfigMap", *["Deployment"] * 3]
    for role in WORKERS:
        deployment = bridge["Deployment", f"triptych-{role}-bridge"]
        kubernetes_validate.validate(deployment, "1.33", strict=True)
        labels = deployment["spec"]["template"]["metadata"]["labels"]
        assert ours["Service", f"triptych-{role}"]["spec"]["selector"].items() <= labels.items()
        others = ours["Deployment", f"triptych-{role}"]["spec"]["template"]["metadata"]["labels"]
        assert not deployment["spec"]["selector"]["matchLabels"].items() <= others.items()
