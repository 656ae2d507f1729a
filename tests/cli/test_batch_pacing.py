"""How many requests `triptych batch` keeps in flight, and what it says of its progress."""

import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from triptych_cli.batch import progress as progress_module
from triptych_cli.batch.pacing import Pacer
from triptych_cli.batch.progress import BatchProgress
from triptych_cli.batch.sender import retry_after

TICK = 0.5


def workers(encoding=0, decoding=0, waiting=0):
    loads = {"encoder": (encoding, 0), "prefill": (0, 0), "decode": (decoding + waiting, waiting)}
    return [
        {"role": role, "address": role, "healthy": True}
        | {"active_requests": active, "waiting_requests": queued}
        for role, (active, queued) in loads.items()
    ]


def fill(pacer, now):
    while pacer.has_room(now):
        pacer.in_flight += 1
    return pacer.in_flight


def test_it_fills_decode_before_any_answer_ends_and_then_queues_little():
    pacer, sizes = Pacer(1024), []
    for tick in range(80):
        running = min(pacer.in_flight, 256)
        pacer.observe(workers(decoding=running, waiting=pacer.in_flight - running), tick * TICK)
        sizes.append(fill(pacer, tick * TICK))
    assert sizes[10] >= 256
    assert max(sizes) < 256 + 64 + 1


def test_other_users_answers_do_not_deepen_its_queue():
    pacer = Pacer(1024)
    for tick in range(80):
        pacer.observe(workers(encoding=pacer.in_flight, decoding=200), tick * TICK)
        fill(pacer, tick * TICK)
    assert pacer.in_flight < 20


def test_a_refusal_pauses_it_and_lowers_its_limit_for_a_while():
    pacer = Pacer(1024)
    pacer.observe(workers(), 0)
    usual = fill(pacer, 0)
    pacer.in_flight = 2
    pacer.count_refusal(retry_after=2, now=0)
    pacer.in_flight = 0
    assert (fill(pacer, 1.9), fill(pacer, 2)) == (0, 2)
    for second in range(2, 60):
        pacer.observe(workers(), second)
    assert fill(pacer, 60) == usual


def test_retry_after_is_seconds_or_a_date():
    assert [retry_after(each) for each in ("3", "", "soon", "-1", "nan")] == [3, *[None] * 4]
    assert retry_after(formatdate(time.time() + 60, usegmt=True)) == pytest.approx(60, abs=30)


def test_a_log_gets_plain_lines_with_the_rate_of_this_run(monkeypatch, capsys):
    clock = iter([0, 0, 0, 20, 20, 20])
    monkeypatch.setattr(progress_module, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    progress = BatchProgress()
    progress.total, progress.answered = 1000, 500
    progress.show(in_flight=0)
    progress.answered += 100
    progress.show(in_flight=8)
    assert capsys.readouterr().err == (
        "600 of 1,000 done, 0 failed, 5.0/s, 0:01:20 left, 8 in flight\n"
    )
