"""Video and audio as a player gives them, with FFmpeg's own command as maker and reference."""

import random
import subprocess

import numpy as np
import pytest

from tests.support.readers import read_audio, read_audio_header, read_frames, read_video_header
from tests.support.tools import tool
from triptych.errors import InvalidRequest

PATTERN = "-f lavfi -i testsrc2=s=160x120:r=25:d=2"
SQUARE_PIXELS = "-vf scale=round(iw*max(sar\\,1)):round(ih/min(sar\\,1)):flags=bilinear"
# Each file's name, and how it is encoded.
VIDEOS = {
    "animation.gif": "",
    "mpeg4.avi": "-c:v mpeg4 -bf 2",
    "h264.avi": "-c:v libx264",
    "camera.avi": "-c:v mjpeg",
    "h264.ts": "-c:v libx264 -g 12",
    "broadcast.ts": "-c:v mpeg2video -bf 2",
    "camcorder.m2ts": "-c:v libx264 -aspect 16:9",
    "dvd.vob": "-c:v mpeg2video -bf 2 -aspect 16:9",
    "wide.mp4": "-vf setsar=4/3",
    "narrow.mp4": "-aspect 1:1",
    "wide.webm": "-aspect 16:9 -deadline realtime",
}


@pytest.fixture
def ffmpeg(tmp_path):
    def run(arguments):
        command = [tool("ffmpeg"), "-v", "error", "-y", *arguments.split()]
        return subprocess.run(command, cwd=tmp_path, capture_output=True)

    return run


@pytest.fixture
def made(ffmpeg, tmp_path):
    def make(arguments, name):
        ffmpeg(f"{arguments} {name}").check_returncode()
        return (tmp_path / name).read_bytes()

    return make


@pytest.mark.parametrize("name", VIDEOS)
def test_frames_are_those_that_ffmpeg_shows(ffmpeg, made, name):
    data = made(f"{PATTERN} {VIDEOS[name]}", name)
    header = read_video_header(data)
    raw = ffmpeg(
        f"-i {name} -vsync passthrough {SQUARE_PIXELS} -f rawvideo -pix_fmt rgb24 -"
    ).stdout
    expected = np.frombuffer(raw, np.uint8).reshape(50, *header.size[::-1], 3).astype(int)
    assert (header.frames, header.seconds) == (50, pytest.approx(2))
    assert bool(header.corrections) == (header.size != (160, 120))  # or its store key would stay
    for index, frame in zip([0, 26, 49], read_frames(data, [0, 26, 49]), strict=True):
        differences = np.abs(expected - frame).mean(axis=(1, 2, 3))
        assert (differences.argmin(), differences.min() < 6) == (index, True)


def test_streams_that_were_joined_play_on(made):
    part = made(f"{PATTERN} -c:v libx264", "part.ts")
    assert read_video_header(part * 2).times == pytest.approx(np.arange(100) / 25)
    np.testing.assert_array_equal(*read_frames(part * 2, [20, 70]))


def test_a_gif_that_is_cut_short_is_refused(made):
    with pytest.raises(InvalidRequest, match="truncated"):
        read_video_header(made(PATTERN, "a.gif")[:-999])


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_the_default_tracks_are_read(made, name):
    sources = ["color=red:d=1", "color=blue:d=1", "anullsrc=d=1", "sine=d=1"]
    inputs = " ".join(f"-f lavfi -i {source}" for source in sources)
    defaults = "-disposition:0 0 -disposition:1 default -disposition:2 0 -disposition:3 default"
    data = made(f"{inputs} -map 0 -map 1 -map 2 -map 3 {defaults}", name)
    assert read_frames(data, [0])[0][0, 0].argmax() == 2
    assert read_audio(data, 16_000).std() > 0.05
    assert (bool(read_video_header(data).corrections), read_audio_header(data).track) == (True, 1)


@pytest.mark.parametrize("name", ["a.aac", "a.aiff", "a.ts", "a.avi", "a.vob"])
def test_samples_are_those_that_ffmpeg_plays(ffmpeg, made, name):
    data = made("-f lavfi -i sine=d=2:r=48000", name)
    expected = np.frombuffer(ffmpeg(f"-i {name} -ar 16000 -f f32le -").stdout, np.float32)
    np.testing.assert_allclose(read_audio(data, 16_000), expected, atol=0.002)


@pytest.mark.parametrize(
    ("name", "options", "most_unnoticed"),
    [
        ("a.mp4", "-x264-params cpu-independent=1", 5),
        ("a.webm", "-deadline realtime", 2),
        ("a.mkv", "-c:v libvpx", 0),
    ],
)
def test_changed_bytes_are_refused_wherever_they_can_be_told(
    ffmpeg, made, tmp_path, name, options, most_unnoticed
):
    data, indices = made(f"{PATTERN} -g 25 -threads 1 {options}", name), range(0, 50, 7)
    whole, unnoticed = read_frames(data, indices), 0
    for seed in range(40):
        choose, damaged = random.Random(seed), bytearray(data)
        at = choose.randrange(len(data) // 4, len(data) * 3 // 4)
        damaged[at : at + 64] = choose.randbytes(64)
        try:
            frames = read_frames(bytes(damaged), indices)
        except InvalidRequest:
            continue
        if not np.array_equal(frames, whole):
            unnoticed += 1
            (tmp_path / name).write_bytes(damaged)
            assert not ffmpeg(f"-i {name} -f null -").stderr, seed
    assert unnoticed <= most_unnoticed
