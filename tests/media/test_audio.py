"""A sound's header and samples, against the tone that was written."""

import io
import struct
import tracemalloc

import av
import numpy as np
import pytest

from tests.support import clips
from tests.support.readers import count_samples, read_audio, read_audio_header
from triptych.errors import InvalidRequest

RATE = 16_000


def mean_tone(seconds, channels=1):
    return clips.tone(seconds, RATE, channels).mean(axis=0) / 2**15


@pytest.mark.parametrize(
    ("container", "codec", "channels"),
    [
        ("wav", "pcm_s16le", 1),
        ("wav", "pcm_s16le", 2),
        ("wav", "pcm_s24le", 6),
        ("wav", "pcm_f32le", 1),
        ("wav", "pcm_f64le", 11),
        ("flac", "flac", 8),
    ],
)
def test_a_lossless_file_at_the_models_rate_is_exactly_the_mean_of_its_channels(
    container, codec, channels
):
    samples = read_audio(clips.audio(1, RATE, channels, container=container, codec=codec), RATE)
    assert samples.dtype == np.float32
    np.testing.assert_array_equal(samples, mean_tone(1, channels).astype(np.float32))


@pytest.mark.parametrize(
    ("rate", "channels", "options"),
    [
        (8_000, 1, {"codec": "pcm_u8"}),
        (8_000, 1, {"codec": "pcm_mulaw"}),
        (44_100, 2, {}),
        (192_000, 1, {"live": True}),
        (22_050, 1, {"container": "mp3"}),
        (44_100, 2, {"container": "mp3", "cover": True}),
        (96_000, 2, {"container": "flac", "live": True}),
        (48_000, 1, {"container": "ogg"}),
        (48_000, 6, {"container": "ogg"}),
        (48_000, 2, {"container": "webm", "live": True}),
        (44_100, 2, {"container": "mp4", "cover": True}),
    ],
)
def test_any_format_rate_and_channels_give_the_same_sound(rate, channels, options):
    data = clips.audio(2, rate, channels, **options)
    header, samples = read_audio_header(data), read_audio(data, RATE)
    assert (header.rate, header.channels) == (rate, channels)
    assert header.seconds == pytest.approx(2, abs=0.1)
    assert count_samples(data, RATE) == len(samples)
    padding = 400 if options.get("container") == "mp4" else 0  # AAC fills its last frame
    assert 2 * RATE <= len(samples) <= 2 * RATE + padding
    assert np.std(samples[: 2 * RATE] - mean_tone(2, channels)) < 0.04


def test_durations_that_webm_rounds_down_are_not_taken_for_a_lie():
    data = clips.audio(8, 48_000, container="webm", options={"frame_duration": "2.5"})
    assert count_samples(data, RATE) == pytest.approx(8 * RATE, abs=16)


def test_pitches_that_the_models_rate_cannot_hold_are_removed():
    assert np.std(read_audio(clips.audio(1, 48_000, hertz=12_000), RATE)) < 0.005


def test_joined_mp3_files_are_read_across_their_tags_and_rates():
    first, second = (clips.audio(1, rate, container="mp3") for rate in (44_100, 22_050))
    data = first + second + b"APETAGEX" + bytes(range(100))
    assert count_samples(data, RATE) == pytest.approx(2 * RATE, rel=0.1)


def test_counting_does_not_hold_the_samples():
    data = clips.audio(60, container="flac")
    tracemalloc.start()
    count = count_samples(data, RATE)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 60 * RATE
    assert peak_bytes < count


def test_a_header_that_understates_the_length_is_not_believed():
    data = bytearray(clips.audio(20, container="flac"))
    data[22:26] = (100).to_bytes(4)
    assert read_audio_header(bytes(data)).seconds == 20


def test_packets_that_understate_the_length_stop_the_decoder():
    data = bytearray(clips.audio(20, container="mp4", codec="alac"))
    time_scale = data.index(b"mdhd") + 16
    data[time_scale : time_scale + 4] = (100 * RATE).to_bytes(4)
    assert read_audio_header(bytes(data)).seconds < 1
    with pytest.raises(InvalidRequest, match=r"longer than the .* s that it declares"):
        read_audio(bytes(data), RATE)


@pytest.mark.parametrize("container", clips.SOUND_CODECS)
@pytest.mark.parametrize("kept", [0.1, 0.5, 0.9])
def test_a_truncated_file_is_refused(container, kept):
    data = clips.audio(3, container=container)
    with pytest.raises(InvalidRequest, match="it is truncated"):
        read_audio_header(data[: int(len(data) * kept)])


@pytest.mark.parametrize("container", ["flac", "ogg", "webm", "mp3"])
def test_a_hole_is_not_skipped(container):
    data = bytearray(clips.audio(3, container=container))
    middle = len(data) // 2
    data[middle : middle + 1000] = b"\x01" * 1000
    with pytest.raises(InvalidRequest, match=r"it is (damaged|truncated)"):
        read_audio(bytes(data), RATE)


def wav_with_rate(rate):
    data = clips.audio()
    return data[:24] + struct.pack("<I", rate) + data[28:]


def silent_wav():
    file = io.BytesIO()
    with av.open(file, "w", format="wav") as output:
        output.add_stream("pcm_s16le", rate=RATE, layout="mono")
        output.start_encoding()
    return file.getvalue()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"some text", "its format is unknown: it must be WAV, MP3, FLAC, Ogg"),
        (lambda: clips.audio(container="flv", codec="aac"), "it is an FLV file"),
        (lambda: clips.video(2), "it has no audio track"),
        (silent_wav, "it has no audio"),
        (lambda: wav_with_rate(2_000_000_000), "its sample rate is 2,000,000,000 Hz"),
        (lambda: clips.audio(codec="pcm_f32le")[:-4] + struct.pack("<f", np.nan), "not a finite"),
    ],
)
def test_what_is_not_sound_is_refused_by_its_cause(make, cause):
    with pytest.raises(InvalidRequest, match=cause):
        read_audio(make(), RATE)
