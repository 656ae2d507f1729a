"""`triptych.LLM`, which starts real processes."""

import json
import subprocess
import sys

import psutil
import pytest

from tests.models.test_pooling import assert_close
from tests.support.documents import text_pdf
from tests.support.pooling import TEXTS, save_embedder
from tests.support.processes import ROOT, is_gone, run, wait_until
from tests.support.reference import reference_for
from triptych import LLM, message
from triptych.client import PartlyFailed
from triptych.errors import StartupError

pytestmark = pytest.mark.system


def test_it_answers_in_order_and_leaves_no_process(tiny, capfd):
    questions = [f"Question {number}?" * (9 - number) for number in range(9)]
    before = set(psutil.Process().children(recursive=True))
    with LLM(tiny("llama"), device="cpu", topology="e+pd") as llm:
        started = set(psutil.Process().children(recursive=True)) - before
        assert {each.info.pid for each in llm.client.status().workers} < {
            each.pid for each in started
        }
        chats = [[{"role": "user", "content": each}] for each in questions]
        answers = llm.chat(chats, temperature=0, max_tokens=8)
        with pytest.raises(PartlyFailed, match=r"1 of 3 failed.* index 1") as raised:
            llm.chat([questions[0], "x" * 2000, questions[2]], temperature=0, max_tokens=8)
    assert all(map(is_gone, started))
    assert "Answering" in capfd.readouterr().err
    assert raised.value.results[2].text == answers[2].text
    for answer, question in zip(answers, questions, strict=True):
        reference_for(tiny("llama")).assert_parity(answer, [message("user", question)], 8)


def test_an_embedder_has_one_worker_which_ends_with_a_killed_script(tiny, tmp_path):
    theirs = save_embedder(tiny("qwen3"), tmp_path)
    script = f"""
import json, time, triptych
llm = triptych.LLM({str(tmp_path)!r}, device="cpu")
print(json.dumps([len(llm.client.status().workers), llm.embed({TEXTS!r})]), flush=True)
time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        try:
            workers, vectors = json.loads(process.stdout.readline())
            started = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()
    assert workers == 1
    assert_close(vectors, theirs.encode(TEXTS))
    wait_until(lambda: all(map(is_gone, started)), 30)


def test_what_keeps_it_from_starting_is_raised(tmp_path):
    with pytest.raises(StartupError, match="max_model_length: up has no such flag"):
        LLM(tmp_path, max_model_length=5)
    with pytest.raises(StartupError, match=r"config\.json"):
        LLM(tmp_path)


@pytest.mark.exhaustive
def test_the_example(tiny, tmp_path):
    (tmp_path / "a.pdf").write_bytes(text_pdf("One", "Two", "Three"))
    models = ["--embedder", tiny("qwen3_vl"), "--reader", tiny("qwen2_5_vl"), "--pages", 2]
    example = ROOT / "examples/ask_pdfs.py"
    result = run(example, tmp_path, "Which?", *models, command=sys.executable)
    assert (result.returncode, result.stdout.count("a.pdf, page")) == (0, 2), result.stderr
