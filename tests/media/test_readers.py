"""Load and a reader's own troubles are never a file's fault, and a file is opened once."""

import asyncio
import os
import signal
import time

import numpy as np
import psutil
import pytest

from tests.support import clips
from tests.support.documents import slow_pdf, text_pdf
from tests.support.stack import eventually
from triptych.errors import InvalidRequest, TriptychError, Unavailable
from triptych.media.audio import AudioFile
from triptych.media.sandbox import pool, process
from triptych.media.sandbox.pool import ReaderFile, ReaderPool
from triptych.media.video.file import VideoFile
from triptych.media.video.frames import FrameReader

PDF = "triptych.media.pdf.file:PdfFile"


@pytest.fixture
def started(monkeypatch):
    """Every reader that starts. Each is first sent the next of `started.signals`."""

    class Started(list):
        def __call__(self):
            reader = process.ReaderProcess()
            self.append(psutil.Process(reader._process.pid))
            if self.signals:
                self[-1].send_signal(self.signals.pop())
            return reader

    readers = Started()
    readers.signals = []
    monkeypatch.setattr(pool, "ReaderProcess", readers)
    return readers


async def until_busy(started, index=0):
    await eventually(lambda: len(started) > index and sum(started[index].cpu_times()[:2]) > 0.8)


async def test_only_work_counts_against_the_limit():
    readers = ReaderPool(timeout_seconds=0.5)
    await readers.call(time.sleep, 1.5)
    with pytest.raises(InvalidRequest, match=r"more than 0\.5 s of processor time"):
        await readers.call(sum, range(10**12))


async def test_a_file_whose_reader_is_killed_is_read_by_another(started):
    file = ReaderFile(ReaderPool(60), PDF, slow_pdf(600))
    rendering = asyncio.create_task(file.call("render", 1, 144))
    await until_busy(started)
    started[0].kill()
    assert ((await rendering).image.size, len(started)) == ((1224, 1584), 2)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_reader_that_never_starts_is_replaced(started, monkeypatch, number):
    monkeypatch.setattr(pool, "STALL_SECONDS", 1)
    started.signals = [number]
    assert await ReaderPool(60).call(os.getpid) == started[1].pid
    await eventually(lambda: not started[0].is_running())


async def test_our_own_trouble_is_no_bad_request(started):
    started.signals = [signal.SIGKILL] * pool.MOST_ATTEMPTS
    with pytest.raises(Unavailable, match="no reader could be kept running"):
        await ReaderPool(60).call(os.getpid)
    with pytest.raises(TriptychError, match="ModuleNotFoundError") as raised:
        await ReaderFile(ReaderPool(60), "absent:Reader", b"").call("header")
    assert raised.value.code == "INTERNAL"


async def test_a_slow_call_gives_way_and_the_next_does_not(started):
    readers, usual = ReaderPool(60), os.getpriority(os.PRIO_PROCESS, 0)
    rendering = asyncio.create_task(ReaderFile(readers, PDF, slow_pdf(600)).call("render", 1, 144))
    await until_busy(started)
    threads = started[0].threads()
    busiest = max(threads, key=lambda thread: thread.user_time)
    await eventually(lambda: os.getpriority(os.PRIO_PROCESS, busiest.id) > usual)
    await rendering
    assert await readers.call(os.getpriority, os.PRIO_PROCESS, 0) == usual


@pytest.mark.parametrize("kind", ["document", "video"])
async def test_each_service_sends_a_file_to_one_reader_once(stack, monkeypatch, kind):
    openings, call = [], process.ReaderProcess.call

    def counting(reader, function, *arguments):
        openings.append(isinstance(function, tuple))
        return call(reader, function, *arguments)

    monkeypatch.setattr(process.ReaderProcess, "call", counting)
    options = {
        "document": {"files": [text_pdf(*"abcdefghijkl")]},
        "video": {"videos": [clips.video(80)], "mm_processor_kwargs": {"num_frames": 40}},
    }
    await stack.client.generate("Hi", max_tokens=1, **options[kind])
    assert (sum(openings), len(openings) > 4) == (2, True)


@pytest.mark.parametrize("options", [{}, {"bf": "3"}, {"intra-refresh": "1"}])
def test_frames_that_are_asked_for_in_portions_are_decoded_no_more_often(monkeypatch, options):
    data = clips.video(200, gop=12 if "intra-refresh" in options else 200, options=options)
    expected, decoded, decode = clips.every_frame(data), [], FrameReader._decode

    def counting(reader, packets):
        for frame in decode(reader, packets):
            decoded.append(frame.pts)
            yield frame

    monkeypatch.setattr(FrameReader, "_decode", counting)
    video = VideoFile(data)
    for start in [*range(0, 200, 5), 20]:
        indices = [start, start + 1, start + 4]
        np.testing.assert_array_equal(video.frames(indices), [expected[at] for at in indices])
    assert len(decoded) < 500


def test_audio_is_decoded_once_for_all_of_its_parts(monkeypatch):
    audio, decodes = AudioFile(clips.audio(2)), []
    whole, decode = AudioFile(clips.audio(2)).samples(8000), audio._mono_at
    monkeypatch.setattr(audio, "_mono_at", lambda rate: decodes.append(rate) or decode(rate))
    parts = [audio.samples(8000, range(start, start + 4000)) for start in range(0, 16000, 4000)]
    np.testing.assert_array_equal(np.concatenate(parts), whole)
    assert decodes == [8000]
