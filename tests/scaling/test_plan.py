"""`triptych plan`. No test times anything: its `--check` shows how near a prediction comes."""

import asyncio
import json
import math

import pytest

from tests.support.pictures import photo
from tests.support.processes import run
from tests.support.stack import WORKERS, eventually, running_stack
from triptych import v1 as pb
from triptych_cli.planning.sizing import SGLANG_TOPOLOGIES, TOPOLOGIES, Sizing
from triptych_cli.planning.workers import RunningWorkers

QUICK = ["--seconds=0.3", "--image-size=112x84", "--prompt-tokens=60", "--output-tokens=4"]


async def plan(stack, *arguments):
    gateway = f"--gateway={stack.gateway.server.address}"
    return await asyncio.to_thread(run, "plan", gateway, *QUICK, *arguments)


async def test_it_measures_every_stage_past_its_caches_and_counts_workers(stack):
    tiles_before = stack.encoder.describe().load.tiles_encoded
    result = await plan(stack, "--rate=2000", "--images=2", "--json", "--check")
    document = json.loads(result.stdout)
    for stage in WORKERS:
        seconds = document["seconds_per_request"][stage]
        assert document[stage] == math.ceil(2000 * seconds / 0.7) > 1
    assert document["most_rate"] >= 2000 / 0.7
    # The template has two markers around each image's 4 by 3 tokens.
    assert document["prompt_tokens"] == pytest.approx(60 + 2 * (12 + 2), abs=3)
    running = document["running"]
    all_on_one_device = 1 / sum(document["seconds_per_request"].values())
    assert running["predicted_rate"] == pytest.approx(all_on_one_device)
    assert running["measured_rate"] > 0
    assert stack.encoder.describe().load.tiles_encoded - tiles_before >= 2 + 3 + 2 * 3


@pytest.mark.parametrize("family", ["qwen2_5_vl", "smolvlm"])
async def test_it_leaves_nothing_in_the_store(tiny, tmp_path, family):
    async with running_stack(tiny(family), topology="epd", embedding_store=tmp_path) as stack:
        assert (await plan(stack, "--rate=1", "--check")).returncode == 0
        await stack.client.embed(photo(), detail="low")  # writes keep their order
        await eventually(lambda: list(tmp_path.glob("*.safetensors")))
    assert len(list(tmp_path.glob("*.safetensors"))) == 1


async def test_a_trickle_of_text_is_not_worth_a_split(stack):
    tiles_before = stack.encoder.describe().load.tiles_encoded
    result = await plan(stack, "--rate=0.01", "--images=0")
    assert "Do not split: --topology epd takes 1 epd, where the full split takes 3" in result.stdout
    assert stack.encoder.describe().load.tiles_encoded == tiles_before


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--rate=0", "above 0"),
        ("--rate=nan", "above 0"),
        ("--image-size=large", "like 1280x720"),
        ("--prompt-tokens=5000", "context of 1024"),
        ("--images=40", "--max-images"),
    ],
)
async def test_a_traffic_that_cannot_be_is_refused(stack, flag, cause):
    result = await plan(stack, "--rate=1", flag)
    assert result.returncode
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("rate", "counts", "topology", "on_sglang"),
    [
        (0.1, [1, 1, 1], "epd", "e+pd"),
        (1.4, [2, 1, 1], "e+pd", "e+pd"),
        (14, [20, 2, 4], "e+p+d", "e+p+d"),
    ],
)
def test_a_split_is_given_up_only_for_a_real_saving(rate, counts, topology, on_sglang):
    sizing = Sizing({"encoder": 0.99, "prefill": 0.09, "decode": 0.19}, rate, utilisation=0.7)
    assert [sizing.workers(letter) for letter in "epd"] == counts
    assert sizing.choose(TOPOLOGIES) == topology
    assert sizing.choose(SGLANG_TOPOLOGIES) == on_sglang


def test_a_model_without_a_tower_needs_no_encoder():
    sizing = Sizing({"prefill": 0.09, "decode": 0.18}, rate=10, utilisation=0.7)
    assert [sizing.workers(letters) for letters in ("e", "p", "d", "pd")] == [0, 2, 3, 4]


def test_stages_that_share_a_device_share_its_time():
    def most_rate(**devices):
        workers = [
            pb.WorkerStatus(role=f"STAGE_{stage.upper()}", healthy=True, info={"device_id": name})
            for stage, names in devices.items()
            for name in names
        ]
        costs = {"encoder": 4, "prefill": 1, "decode": 2}
        return RunningWorkers(pb.StatusResponse(workers=workers)).most_rate(costs)

    assert most_rate(encoder="a", prefill="b", decode="c") == 1 / 4
    assert most_rate(encoder="aa", prefill="b", decode="c") == 1 / 4
    assert most_rate(encoder="ad", prefill="b", decode="c") == 1 / 2
    assert most_rate(encoder="ab", prefill="b", decode="c") == 1 / 3
    assert most_rate(encoder="a", prefill="a", decode="a") == 1 / 7
