"""Why some code is ours. Each test fails once the library could take that code's place."""

import os
import subprocess
import sys
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from multiprocessing import get_context

import pytest
from transformers.cli.serving.utils import get_response_template
from transformers.utils.chat_parsing import parse_response

from tests.support.builders.scripted import scripted_checkpoint
from triptych.models.checkpoint import Checkpoint

LIVE_GAUGE = """
from prometheus_client import CollectorRegistry, Gauge, multiprocess
Gauge("backlog", "", multiprocess_mode="livesum").set_function(lambda: 7)
multiprocess.MultiProcessCollector(registry := CollectorRegistry())
print(registry.get_sample_value("backlog"))
"""


@pytest.fixture(scope="module")
def parse(tiny, tmp_path_factory):
    checkpoint = Checkpoint(scripted_checkpoint(tiny, tmp_path_factory.mktemp("parser"), "xml"))
    template = get_response_template(checkpoint.family.processor, checkpoint.config)
    return lambda text: parse_response(text, template, prefix="")


def test_transformers_parser_presents_a_call_that_was_cut_off_as_whole(parse):
    cut = "<tool_call>\n<function=delete>\n<parameter=folder>\n/home\n</parameter>\n<parameter=only"
    [call] = parse(cut)["tool_calls"]
    assert call["function"] == {"name": "delete", "arguments": {"folder": "/home"}}


def test_transformers_parser_takes_a_tag_in_the_middle_of_an_answer_for_reasoning(parse):
    assert "then the plan" not in parse("Write <think> and then the plan.")["content"]


def test_prometheus_multiprocess_mode_loses_a_gauge_that_is_worked_out_when_read(tmp_path):
    environment = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", LIVE_GAUGE], env=environment) == b"0.0\n"


def test_one_crash_fails_every_call_of_a_process_pool():
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        list(pool.map(time.sleep, [0.1] * 4))  # so that both have started
        innocent = pool.submit(time.sleep, 30)
        pool.submit(os._exit, 1)
        with pytest.raises(BrokenExecutor):
            innocent.result()
