"""Workers that die give their share of the device back, though a peer had mapped their pools."""

import psutil
import torch

from tests.support.pictures import photo
from tests.support.processes import triptych_up, wait_until
from tests.support.runners import DEVICE
from triptych import Answer, Client, message
from triptych import v1 as pb

QUESTION = [message("user", "What is this?", [photo()])]
OPTIONS = {"seed": 1, "max_tokens": 900, "ignore_eos": True}
KILLS = 3 * [pb.STAGE_DECODE] + 3 * [pb.STAGE_PREFILL]
# On a GPU the KV pools fill the device, so one that lingered would be many times this.
SPARE_BYTES = 2**30


def used_bytes():
    if DEVICE.type == "cpu":
        return psutil.virtual_memory().used
    free, total = torch.cuda.mem_get_info(DEVICE)
    return total - free


def healthy_worker(client, stage):
    workers = client.status().workers
    return next((each.info for each in workers if each.role == stage and each.healthy), None)


def kill_and_await_return(client, stage):
    victim = healthy_worker(client, stage)
    assert healthy_worker(client, pb.STAGE_DECODE).load.active_requests, "the answer has ended"
    psutil.Process(victim.pid).kill()
    wait_until(lambda: (healthy_worker(client, stage) or victim).pid != victim.pid)
    assert healthy_worker(client, stage).capabilities == victim.capabilities


def test_answers_and_memory_outlast_six_kills(tiny, tmp_path):
    flags = [f"--model={tiny('qwen2_5_vl')}", f"--device={DEVICE}", "--dtype=float32"]
    with (
        triptych_up(tmp_path, *flags, "--recovery-seconds=120") as up,
        Client(up.wait_until_ready().address) as client,
    ):
        expected, before = client.generate(QUESTION, **OPTIONS), used_bytes()
        for stage in KILLS:
            client.clear_caches()  # so that the KV is handed over each time
            stream = client.stream(QUESTION, **OPTIONS)
            opening = [next(stream), next(stream)]
            kill_and_await_return(client, stage)
            assert Answer.join([*opening, *stream]).token_ids == expected.token_ids
        assert client.generate(QUESTION, **OPTIONS).token_ids == expected.token_ids
        assert used_bytes() - before < SPARE_BYTES
