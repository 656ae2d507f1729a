"""Reads an audio file's header and its samples."""

import io
import itertools
import sys
from collections.abc import Iterable, Iterator
from fractions import Fraction

import numpy as np
from av import AudioFrame, AudioResampler, AudioStream, InvalidDataError
from av.container import InputContainer
from numpy.typing import NDArray

from triptych.errors import InvalidRequest
from triptych.media.containers.opening import (
    AUDIO_FORMATS,
    default_track,
    open_container,
    refusing_damage,
)
from triptych.media.containers.streams import flac_samples
from triptych.media.headers import AudioHeader

Samples = NDArray[np.float32]

HIGHEST_RATE = 768_000  # the resampler's filter grows with the rate
# How much longer than its timestamps audio may be. A recorder's two clocks drift apart.
SLACK_SECONDS, SLACK_RATIO = 1.0, 1.05
# An MP3 file's demuxer takes the tags at its end, or between joined files, for audio.
MP3_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")
SAMPLE_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}


class AudioFile:
    """An open audio file, or a video's default audio track. Use it through a `ReaderFile`."""

    @refusing_damage()
    def __init__(self, data: bytes) -> None:
        """The length is that of the packets, since a file's own figure may be missing or false."""
        self._data = data
        self._samples: dict[int, Samples] = {}  # by rate
        with open_container(io.BytesIO(data), AUDIO_FORMATS) as container:
            stream = _audio_stream(container)
            ticks, span = _total_and_span(container, stream)
            # WebM rounds the packets' durations down, and browsers leave some out.
            seconds = float(max(ticks, span) * (stream.time_base or 0))
            if container.format.name == "flac" and ticks < flac_samples(data):
                raise InvalidRequest(
                    f"it is truncated: it has {ticks:,} of its {flac_samples(data):,} samples"
                )
            if seconds <= 0:
                raise InvalidRequest("it has no audio")
            track = container.streams.audio.index(stream)
            self._header = AudioHeader(seconds, stream.rate, stream.channels, track)

    def header(self) -> AudioHeader:
        return self._header

    def count_samples(self, rate: int) -> int:
        """The length of what `samples` returns, found without holding it."""
        return sum(len(samples) for samples in self._mono_at(rate))

    def samples(self, rate: int, span: range = range(sys.maxsize)) -> Samples:
        """The mean of the channels, at that many samples a second."""
        if rate not in self._samples:  # once for all of its parts
            self._samples[rate] = np.concatenate(list(self._mono_at(rate)))
        return self._samples[rate][span.start : span.stop]

    def _mono_at(self, rate: int) -> Iterator[Samples]:
        is_empty = True
        with refusing_damage(), open_container(io.BytesIO(self._data), AUDIO_FORMATS) as container:
            frames = _bounded(_decoded(container), self._header.seconds)
            # Files that were joined can change their rate midway.
            for _, alike in itertools.groupby(frames, lambda frame: frame.rate):
                for frame in _resampled(map(_mono, alike), rate):
                    is_empty = False
                    yield np.array(frame.to_ndarray()[0], dtype=np.float32)
        if is_empty:
            raise InvalidRequest("it has no audio")


def _audio_stream(container: InputContainer) -> AudioStream:
    if not container.streams.audio:
        raise InvalidRequest("it has no audio track")
    stream = default_track(container.streams.audio)
    if stream.codec_context is None:
        raise InvalidRequest("its audio codec is not supported")
    _check_rate(stream.rate)
    return stream


def _total_and_span(container: InputContainer, stream: AudioStream) -> tuple[int, int]:
    """The sum of the packets' durations, and the time that they cover, in the stream's ticks."""
    total = span = 0
    start = None
    for packet in container.demux(stream):
        total += packet.duration or 0
        if packet.pts is not None:
            start = packet.pts if start is None else start
            span = packet.pts + (packet.duration or 0) - start
    return total, span


def _check_rate(rate: int) -> None:
    if not 0 < rate <= HIGHEST_RATE:
        raise InvalidRequest(f"its sample rate is {rate:,} Hz, outside 1 to {HIGHEST_RATE:,}")


def _decoded(container: InputContainer) -> Iterator[AudioFrame]:
    stream = _audio_stream(container)
    if stream.codec_context.name == "flac":  # some MP3 encoders write wrong checksums
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
    for packet in container.demux(stream):
        try:
            yield from stream.decode(packet)
        except InvalidDataError:
            if not bytes(packet).startswith(MP3_TAGS):
                raise


def _bounded(frames: Iterable[AudioFrame], declared_seconds: float) -> Iterator[AudioFrame]:
    seconds = 0.0
    for frame in frames:
        _check_rate(frame.rate)
        seconds += frame.samples / frame.rate
        if seconds > declared_seconds * SLACK_RATIO + SLACK_SECONDS:
            raise InvalidRequest(
                f"it is damaged: it is longer than the {declared_seconds:.3g} s that it declares"
            )
        yield frame


def _mono(frame: AudioFrame) -> AudioFrame:
    """FFmpeg's own downmix weighs the channels. transformers takes their plain mean."""
    channels = frame.layout.nb_channels
    kind = np.dtype(SAMPLE_TYPES[frame.format.packed.name])
    count = frame.samples * (1 if frame.format.is_planar else channels)
    samples = np.stack([np.frombuffer(memoryview(each), kind, count) for each in frame.planes], 1)
    values = samples.reshape(-1, channels).mean(axis=1, dtype=np.float64)
    if kind.kind != "f":
        full_scale = 2.0 ** (8 * kind.itemsize - 1)
        values = values / full_scale - (kind.kind == "u")
    if not (np.abs(values) <= np.finfo(np.float32).max).all():
        raise InvalidRequest("it is damaged: a sample is not a finite number")
    mono = AudioFrame.from_ndarray(values.astype(np.float32)[None], format="flt", layout="mono")
    mono.rate = frame.rate
    mono.time_base = Fraction(1, frame.rate)
    return mono


def _resampled(frames: Iterable[AudioFrame], rate: int) -> Iterator[AudioFrame]:
    resampler = AudioResampler("flt", "mono", rate, threads=1)
    for frame in itertools.chain(frames, [None]):
        yield from filter(None, resampler.resample(frame))
