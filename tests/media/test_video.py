"""A video's header and frames, against a plain decode from its start."""

import io
import struct
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest

from tests.support import clips
from tests.support.readers import read_frames, read_video_header
from triptych.errors import InvalidRequest
from triptych.media.sandbox.pool import ReaderFile, ReaderPool
from triptych.media.video import frames
from triptych.media.video.timeline import VP8_SHOW_FRAME

OPEN_GOP = {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"}
FRAGMENTED = {"movflags": "frag_keyframe+empty_moov"}
INDEX_FIRST = {"movflags": "frag_keyframe+delay_moov"}
KINDS = {
    "mp4": {},
    "mov": {"container": "mov"},
    "mkv": {"container": "matroska", "fps": Fraction(30000, 1001)},
    "webm": {"container": "webm"},
    "a browser's webm": {"container": "webm", "codec": "libvpx", "live": True},
    "fragmented": {"container_options": FRAGMENTED},
    "open gop": {"options": OPEN_GOP},
    "10-bit hevc": {"codec": "libx265", "pixel_format": "yuv420p10le"},
    "av1": {"codec": "libsvtav1", "size": (64, 64)},
    "mpeg-4 part 2": {"codec": "mpeg4"},
    "prores": {"container": "mov", "codec": "prores", "pixel_format": "yuv422p10le"},
}


@pytest.fixture
def decoded(monkeypatch):
    """Every frame that the decoder gives."""
    seen, decode = [], frames.FrameReader._decode

    def watched(reader, packets):
        for frame in decode(reader, packets):
            seen.append(frame.pts)
            yield frame

    monkeypatch.setattr(frames.FrameReader, "_decode", watched)
    return seen


def assert_reads(data, expected, step=1):
    assert read_video_header(data).frames == len(expected)
    samples = [[index] for index in range(0, len(expected), step)]
    for indices in [*samples, [len(expected) - 1, 0, 0, len(expected) // 2], range(len(expected))]:
        got = read_frames(data, indices)
        np.testing.assert_array_equal(got, [expected[index] for index in indices])


@pytest.mark.parametrize("kind", KINDS)
def test_frames_are_those_of_a_plain_decode_and_few_others_are_decoded(kind, decoded):
    data = clips.video(48, **KINDS[kind])
    expected = clips.every_frame(data)
    header = read_video_header(data)
    fps = float(KINDS[kind].get("fps", 8))
    assert (header.size, header.fps, header.seconds) == (expected[0].shape[1::-1], fps, 48 / fps)
    assert header.times == pytest.approx([index / fps for index in range(48)], abs=1e-3)
    assert decoded == []

    read_frames(data, [1, 47])
    assert len(decoded) <= 20
    assert_reads(data, expected, step=5)


@pytest.mark.parametrize("container", ["mp4", "webm"])
def test_a_variable_rate_gives_each_frames_time_and_the_mean_rate(container):
    milliseconds = [*range(0, 1000, 50), *range(1000, 5000, 500)]
    data = clips.video(container=container, milliseconds=milliseconds)
    header = read_video_header(data)
    assert header.times == pytest.approx([each / 1000 for each in milliseconds])
    assert 4.5 < header.seconds <= 5
    assert header.fps == pytest.approx(28 / header.seconds)
    assert_reads(data, clips.every_frame(data), step=5)


def test_frames_that_an_edit_list_cuts_out_are_not_counted():
    whole = clips.video(36)
    trimmed = clips.remuxed([whole], shift=5)
    with av.open(io.BytesIO(trimmed)) as container:
        assert container.streams.video[0].frames == 36  # which transformers would believe
    assert read_video_header(trimmed).seconds == 31 / 8
    assert_reads(trimmed, clips.every_frame(whole)[5:], step=3)


@pytest.mark.parametrize("options", [{"options": OPEN_GOP}, {"codec": "libx265"}])
def test_a_clip_cut_without_encoding_starts_at_its_first_keyframe(options):
    cut = clips.remuxed([clips.video(36, **options)], "matroska", skip=3)
    expected = clips.every_frame(cut)[-read_video_header(cut).frames :]
    assert 20 < len(expected) <= 24
    assert_reads(cut, expected, step=3)


def test_keyframes_that_need_earlier_pictures_are_not_trusted():
    data = clips.video(36, options={"x264-params": "intra-refresh=1"})
    assert_reads(data, clips.every_frame(data), step=5)


def test_timestamps_in_the_order_stored_do_not_swap_frames():
    def in_stored_order(packet):
        packet.pts = packet.dts

    whole = clips.video(24, options={"x264-params": "bframes=3:b-adapt=0"})
    data = clips.remuxed([whole], "matroska", shift=-2, retime=in_stored_order)
    assert_reads(data, clips.every_frame(whole))


def test_frames_that_share_a_timestamp_are_told_apart():
    def in_pairs(packet):
        packet.pts = packet.dts = packet.pts - packet.pts % 250

    whole = clips.video(24, container="webm")
    assert_reads(clips.remuxed([whole], "webm", retime=in_pairs), clips.every_frame(whole))


def test_a_picture_that_vp8_never_shows_is_not_a_frame():
    whole = clips.video(12, container="webm", codec="libvpx")
    with av.open(io.BytesIO(whole)) as container:
        packet = bytes(list(container.demux())[3])
    data = whole.replace(packet, bytes([packet[0] & ~VP8_SHOW_FRAME]) + packet[1:])
    assert read_video_header(data).frames == 11
    assert_reads(data, clips.every_frame(data))


def test_a_size_that_changes_midway_is_scaled_to_the_headers():
    small, large = (clips.video(12, size, container="webm") for size in [(64, 48), (128, 96)])
    with av.open(io.BytesIO(large)) as container:
        scaled = [
            frame.to_ndarray(format="rgb24", width=64, height=48)
            for frame in container.decode(video=0)
        ]
    assert_reads(clips.remuxed([small, large], "webm"), clips.every_frame(small) + scaled, step=4)


def test_a_header_cannot_hide_huge_pictures(monkeypatch):
    monkeypatch.setattr(frames, "MOST_UNDECLARED_PIXELS", 100 * 100)
    parts = [clips.video(1, size, container="webm") for size in [(64, 48), (256, 192)]]
    data = clips.remuxed(parts, "webm")
    assert read_video_header(data).size == (64, 48)
    with pytest.raises(InvalidRequest, match="cannot be decoded"):
        read_frames(data, [1])


@pytest.mark.parametrize("container", ["mov", "matroska"])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_phones_clip_is_upright(container, rotation, mirrored):
    data = clips.video(2, container=container, rotation=rotation, mirrored=mirrored)
    expected = np.rot90(clips.every_frame(data)[1], rotation // 90)
    expected = np.fliplr(expected) if mirrored else expected
    assert read_video_header(data).size == expected.shape[1::-1]
    np.testing.assert_array_equal(read_frames(data, [1])[0], expected)


def test_a_single_frame_is_a_video():
    data = clips.video(1, container="webm")
    assert_reads(data, clips.every_frame(data))
    with pytest.raises(InvalidRequest, match="there is no frame 1"):
        read_frames(data, [1])


@pytest.mark.parametrize(
    "options",
    [{}, {"container_options": INDEX_FIRST}, {"container": "matroska"}, KINDS["a browser's webm"]],
)
def test_a_file_cut_anywhere_is_refused_as_truncated(options):
    data = clips.video(24, **options)
    with av.open(io.BytesIO(data)) as container:
        cuts = [packet.pos + packet.size // 2 for packet in container.demux() if packet.size]
    for length in [20, *cuts]:
        with pytest.raises(InvalidRequest, match="it is truncated"):
            read_video_header(data[:length])


def test_a_cut_between_frames_is_told_even_if_the_data_declares_no_size():
    data = bytearray(clips.video(12, gop=100, container_options=FRAGMENTED))
    size_at = data.index(b"mdat") - 4
    data[size_at : size_at + 4] = bytes(4)
    with av.open(io.BytesIO(data)) as container:
        cut = list(container.demux())[6].pos
    with pytest.raises(InvalidRequest, match="it is truncated"):
        read_video_header(bytes(data[:cut]))


def test_notes_after_the_last_box_are_not_taken_for_damage():
    assert read_video_header(clips.video(4) + b"a camera's own trailer").frames == 4


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_damage_refuses_the_frames_that_depend_on_it_and_shifts_no_others(codec):
    whole = clips.video(36, codec=codec)
    with av.open(io.BytesIO(whole)) as container:
        packet = list(container.demux())[1]
    damaged = bytearray(whole)
    damaged[packet.pos + 4 : packet.pos + packet.size] = bytes(packet.size - 4)
    with pytest.raises(InvalidRequest, match="it is damaged"):
        read_frames(bytes(damaged), [8])
    np.testing.assert_array_equal(
        read_frames(bytes(damaged), [30])[0], clips.every_frame(whole)[30]
    )


@pytest.mark.parametrize("live", [False, True])
def test_a_hole_in_a_webm_file_is_not_skipped(live):
    data = bytearray(clips.video(36, container="webm", live=live))
    middle = len(data) // 2
    data[middle : middle + 600] = bytes(600)
    with pytest.raises(InvalidRequest, match="it is damaged"):
        read_video_header(bytes(data))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "it is empty"),
        (lambda: b"some text", "its format is unknown: it must be MP4, MOV, WebM, MKV, AVI"),
        (lambda: b"<!DOCTYPE html>", "it is a web page"),
        (lambda: clips.video(2, container="flv"), "it is an FLV file"),
        (lambda: clips.video(9, container="avi", codec="mpeg4")[:-500], "it is truncated"),
        (lambda: clips.audio(), "it is a WAV file"),
        (lambda: clips.audio(container="mp4", cover=True), "it has no video track"),
        (lambda: clips.video(2).replace(b"avc1", b"abcd"), "its video codec is not supported"),
        (lambda: struct.pack(">I4s4sI4s", 12, b"ftyp", b"heic", 8, b"meta"), "a still image"),
    ],
)
def test_what_is_not_a_video_is_refused_by_its_cause(make, cause):
    with pytest.raises(InvalidRequest, match=cause):
        read_video_header(make())


async def test_the_readers_run_in_a_child_process():
    pool, data = ReaderPool(timeout_seconds=60), clips.video(6)
    video = ReaderFile(pool, "triptych.media.video.file:VideoFile", data)
    assert await video.call("header") == read_video_header(data)
    np.testing.assert_array_equal(await video.call("frames", [5]), read_frames(data, [5]))
    with pytest.raises(InvalidRequest, match="it is truncated"):
        await ReaderFile(pool, video.reader, data[:-100]).call("frames", [5])


def test_the_readers_import_nothing_heavy():
    program = (
        "import sys, triptych.media.audio, triptych.media.video.file;"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_the_services_leave_ffmpeg_to_their_readers():
    program = (
        "import sys, triptych_gateway.service, triptych_encoder.service;print('av' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
