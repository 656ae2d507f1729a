"""A context costs half a gigabyte of a GPU that another worker's pool was sized to fill."""

import os
import subprocess
import sys

import pytest
import torch
import uvloop

from tests.support.pictures import photo
from tests.support.processes import ROOT
from tests.support.stack import running_stack


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs a second GPU")
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5"])
def test_workers_open_no_context_on_a_gpu_that_is_not_theirs(tiny, family):
    """In a new process, since a context lasts as long as its process does."""
    environment = os.environ | {"TEST_DEVICE": "cuda:1"}
    command = [sys.executable, "-m", __name__, tiny(family)]
    output = subprocess.check_output(command, env=environment, cwd=ROOT, text=True)
    assert output.splitlines()[-1] == "[1]"


async def gpus_with_a_context(model):
    async with running_stack(model) as stack:
        await stack.client.generate("What is this?", images=[photo()], max_tokens=8, top_p=0.9)
    return [*filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))]


if __name__ == "__main__":
    print(uvloop.run(gpus_with_a_context(sys.argv[1])))
