"""A fleet changes its release or its model under load, and loses no request."""

import asyncio
import io
import os
import subprocess
import tarfile
from contextlib import AsyncExitStack

import kubernetes_validate
import pytest

from tests.scaling.autoscaler import manifests
from tests.scaling.loads import ask, under_load
from tests.scaling.pods import Pods, gateway_for
from tests.support.pictures import photo, saved
from tests.support.processes import ROOT, by_module
from tests.support.reference import reference_for
from tests.support.stack import WORKERS, eventually, paused, serve
from triptych import AsyncClient, TriptychError, message
from triptych.client.conversation import tool
from triptych.rpc.addresses import free_port

FIRST_RELEASE = "4743f73"
CAT = [message("user", "What is this?", [photo("chelsea")])]
GREEDY = {"temperature": 0, "max_tokens": 8}
# What the first release's workers cannot serve, and then what they would answer otherwise.
NEW_REQUESTS = {
    "pages or processor options": {"files": [saved(photo(), "PDF")], **GREEDY},
    "processor options": {
        "images": [photo()],
        "mm_processor_kwargs": {"max_pixels": 3136},
        **GREEDY,
    },
    "a format with calls": {"tools": [tool("look")], "tool_choice": "required", "temperature": 0},
}
CHANGED_REQUESTS = [
    {"images": [ROOT / "tests/released/profiles/red_for_blue.png"], "logprobs": 1, **GREEDY},
    {"seed": 7, "temperature": 1, "max_tokens": 8},
]


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    """The environment in which `python -m triptych_cli` is that of the first release."""
    folder = tmp_path_factory.mktemp("first-release")
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    packages = [folder / "src", folder / "gateway", folder / "cli", *folder.glob("services/*")]
    return {"PYTHONPATH": os.pathsep.join(map(str, packages))}


async def answered(answers, more=8):
    count = len(answers)
    await eventually(lambda: len(answers) >= count + more, 60)


@pytest.mark.system
@pytest.mark.parametrize(
    "order", [WORKERS, pytest.param(WORKERS[::-1], marks=pytest.mark.exhaustive)]
)
async def test_the_first_release_is_replaced_one_worker_at_a_time(
    stack, first_release, tmp_path, monkeypatch, order
):
    model = stack.model
    requests = [*NEW_REQUESTS.values(), *CHANGED_REQUESTS]
    expected = [await stack.client.generate("Hi", **options) for options in requests]
    monkeypatch.setattr(stack.gateway.fleet, "_discover", lambda: asyncio.sleep(0))  # keeps its own
    with Pods(tmp_path, monkeypatch) as pods:
        starts = [pods.start(role, model, **first_release) for role in WORKERS]
        old = dict(zip(WORKERS, await asyncio.gather(*starts), strict=True))
        assert not any(pod.describe().model.whole_weights_digest for pod in old.values())
        async with gateway_for(model) as gateway:
            for cause, options in NEW_REQUESTS.items():
                with pytest.raises(TriptychError, match=f"{cause}.*the gateway's release"):
                    await gateway.client.generate("Hi", **options)
            async with under_load(gateway.client, (CAT, 8), callers=4) as answers:
                for (
                    role
                ) in order:  # so that each hand-off runs from old to new, and from new to old
                    pods.ready[role].append(new := getattr(stack, role))
                    before = new.describe().load.batches
                    await eventually(lambda: new.describe().load.batches > before)  # noqa: B023
                    await answered(answers)

                for turn in range(4):  # old and new would take turns, if they were alike
                    for options, right in zip(requests, expected, strict=True):
                        answer = await gateway.client.generate(
                            "Hi", cache_salt=str(turn), **options
                        )
                        assert answer.token_ids == right.token_ids
                        logprob = answer.tokens[0].logprob.logprob
                        assert logprob == pytest.approx(right.tokens[0].logprob.logprob, abs=1e-4)

                for role in order:
                    await pods.stop(role, old[role])
                    await answered(answers)
    assert len({tuple(answer.token_ids) for answer in answers}) == 1
    reference_for(model).assert_parity(answers[0], CAT, 8, min_new_tokens=8)


@pytest.mark.system
async def test_the_first_releases_gateway_uses_todays_workers(stack, first_release):
    port = free_port("127.0.0.1")
    flags = [f"--{role}-addresses={getattr(stack, role).server.address}" for role in WORKERS]
    flags += [f"--model={stack.model}", f"--grpc-port={port}", "--http-port=0"]
    command = [*by_module(), "gateway", *flags]
    gateway = await asyncio.create_subprocess_exec(*command, env=os.environ | first_release)
    try:
        async with AsyncClient(f"127.0.0.1:{port}") as client, asyncio.timeout(60):
            await client._channel.channel_ready()
            assert not (await client.status()).http_port  # which only later gateways give
            answer = await client.generate(CAT, **GREEDY)
    finally:
        gateway.kill()
        await gateway.wait()
    reference_for(stack.model).assert_parity(answer, CAT, 8)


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
        gateway = await held.enter_async_context(gateway_for(models[0]))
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
        gateway = await held.enter_async_context(gateway_for(old_model))
        (prefill, _), (_, stop_decode) = old["prefill"], old["decode"]
        with paused(prefill.device.thread):
            asking = asyncio.create_task(ask(gateway.client, CAT, 8))
            await eventually(lambda: prefill.describe().load.active_requests)
            for role in WORKERS:
                await start_worker(held, pods, role, new_model)
            await stop_decode()
        answer = await asking
    assert assert_each_from_one_model([answer], [old_model, new_model]) == {new_model}


async def test_a_model_of_another_family_comes_in_with_a_gateway_of_its_own(tiny, pods):
    models = tiny("qwen2_5_vl"), tiny("qwen3_vl")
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
