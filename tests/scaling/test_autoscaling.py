"""The KEDA manifests are valid, and their rule follows a load that shifts between real workers."""

import asyncio

import httpx
import kubernetes_validate
import pytest
from cloudcoil.models.keda.v1alpha1 import ScaledObject

from tests.scaling.autoscaler import Autoscaler, manifests, prometheus, wait_until_scraping
from tests.scaling.loads import heavy_on, under_load
from tests.scaling.pods import Pods, gateway_for
from tests.support.reference import reference_for
from tests.support.stack import WORKERS, eventually

# A default batch has room for every caller, and then decode is rightly left with one worker.
FLAGS = {"encoder": [], "prefill": [], "decode": ["--max-batch-size=6"]}


@pytest.fixture(scope="module")
def objects():
    documents = manifests("kubernetes-autoscaling")
    return {(each["kind"], each["metadata"]["name"]): each for each in documents}


def test_the_manifests_fit_the_schemas_of_kubernetes_and_keda(objects):
    for (kind, _), document in objects.items():
        if kind == "ScaledObject":
            ScaledObject.model_validate(document, extra="forbid")  # generated from KEDA's CRD
        else:
            kubernetes_validate.validate(document, "1.33", strict=True)


@pytest.mark.parametrize("role", WORKERS)
def test_each_stage_is_scaled_by_its_own_signal_and_has_time_to_drain(objects, role):
    spec = objects["ScaledObject", f"triptych-{role}"]["spec"]
    deployment = objects["Deployment", spec["scaleTargetRef"]["name"]]["spec"]
    pod = deployment["template"]["spec"]
    assert pod["containers"][0]["args"][0] == role
    assert "replicas" not in deployment  # or each `kubectl apply` would undo the scaling
    for trigger in spec["triggers"]:
        assert f'="{role}"' in trigger["metadata"]["query"]
        assert trigger["metadata"]["serverAddress"].startswith("http://")
    behavior = spec["advanced"]["horizontalPodAutoscalerConfig"]["behavior"]
    [policy] = behavior["scaleDown"]["policies"]
    assert policy["periodSeconds"] > pod["terminationGracePeriodSeconds"]


@pytest.mark.exhaustive
async def test_the_rule_follows_a_shifting_load_and_no_request_fails(
    objects, tiny, tmp_path, monkeypatch
):
    model = tiny("qwen2_5_vl")
    changes = []  # each a role, and +1 or -1

    async def keep_scaling(role, series):
        scaler = Autoscaler(objects["ScaledObject", f"triptych-{role}"]["spec"], series, most=2)
        while True:
            current = len(pods.ready[role])
            wanted = await scaler.replicas(current)
            if wanted > current:
                changes.append((role, +1))
                await pods.start(role, model, *FLAGS[role])
            elif wanted < current:
                changes.append((role, -1))
                await pods.stop(role, pods.ready[role][0])  # the older, which is surely in use
            await asyncio.sleep(0.5)

    async def shift_load_to(role):
        """Until the stage has a second worker that serves, and the others are back to one."""
        seen = len(changes)
        async with under_load(gateway.client, heavy_on(role), callers=24) as answers:
            wanted = {each: 1 + (each == role) for each in WORKERS}
            await eventually(lambda: {r: len(pods.ready[r]) for r in WORKERS} == wanted, 120)
            await eventually(lambda: pods.ready[role][1].describe().load.batches)
        assert [each for each, change in changes[seen:] if change > 0] == [role], changes
        messages, tokens = heavy_on(role)
        assert len({tuple(answer.token_ids) for answer in answers}) == 1
        reference_for(model).assert_parity(answers[0], messages, tokens, min_new_tokens=tokens)

    with Pods(tmp_path, monkeypatch) as pods:
        await asyncio.gather(*(pods.start(role, model, *FLAGS[role]) for role in WORKERS))
        async with gateway_for(model) as gateway, asyncio.TaskGroup() as tasks:
            url = pods.enter_context(prometheus(tmp_path, f"{gateway.url}/metrics/targets"))
            async with httpx.AsyncClient(base_url=url, trust_env=False) as series:
                await asyncio.to_thread(wait_until_scraping, url)
                loops = [tasks.create_task(keep_scaling(role, series)) for role in WORKERS]
                for role in WORKERS:
                    await shift_load_to(role)
                for loop in loops:
                    loop.cancel()
    assert sorted(changes) == [
        ("decode", 1),
        ("encoder", -1),
        ("encoder", 1),
        ("prefill", -1),
        ("prefill", 1),
    ]
