"""What `batch` says of its progress, and how it reads Retry-After."""

import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from triptych_cli.batch import progress as progress_module
from triptych_cli.batch.progress import BatchProgress
from triptych_cli.batch.sender import retry_after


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
