"""Small video and sound files, made with PyAV."""

import io
import os
from fractions import Fraction

import av
import numpy as np

QUIET = {"libx265": {"x265-params": "log-level=none"}}


class Pipe(io.BytesIO):
    """A file that cannot seek, so that a muxer leaves sizes and counts out, as a browser's does."""

    def seekable(self):
        return False


def picture(index, size=(64, 48), seed=0):
    """A pattern that drifts, so that no two frames are alike and each is predicted from others."""
    width, height = size
    y, x = np.mgrid[:height, :width]
    waves = [np.sin((x + index) / 7 + seed), np.sin((y - index) / 5), np.sin((x + y + index) / 23)]
    return (np.stack(waves, axis=-1) * 110 + 128).astype(np.uint8)


def video(
    frames=24,
    size=(64, 48),
    fps=8,
    *,
    container="mp4",
    codec=None,
    seed=0,
    pixel_format="yuv420p",
    gop=12,
    options=None,
    container_options=None,
    rotation=0,
    mirrored=False,
    milliseconds=None,
    live=False,
):
    """A clip's bytes. `rotation` is anticlockwise, and `milliseconds` gives each frame's time."""
    codec = codec or ("libvpx-vp9" if container == "webm" else "libx264")
    file = Pipe() if live else io.BytesIO()
    with av.open(file, "w", format=container, container_options=container_options) as output:
        stream = output.add_stream(codec, rate=fps, options=QUIET.get(codec, {}) | (options or {}))
        stream.width, stream.height = size
        stream.pix_fmt = pixel_format
        stream.gop_size = gop
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        tick = Fraction(1, 1000) if milliseconds else 1 / Fraction(fps)
        stream.codec_context.time_base = tick
        for index, pts in enumerate(milliseconds or range(frames)):
            frame = av.VideoFrame.from_ndarray(picture(index, size, seed), format="rgb24")
            frame.pts, frame.time_base = pts, tick
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    if codec == "libsvtav1":
        # Run as root, it leaves its caller a real-time thread. Every later thread would inherit
        # that, and one that spins would then starve the rest for ever.
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    return file.getvalue()


def remuxed(clips, container="mp4", *, skip=0, shift=0, retime=None, container_options=None):
    """The clips' packets in one file, without the first `skip` and `shift` frames earlier."""
    file = io.BytesIO()
    with av.open(file, "w", format=container, container_options=container_options) as output:
        stream, start = None, 0
        for clip in clips:
            with av.open(io.BytesIO(clip)) as source:
                original = source.streams.video[0]
                stream = stream or output.add_stream_from_template(original)
                packets = [packet for packet in source.demux(original) if packet.size]
                for packet in packets[skip:]:
                    offset = (start - shift) * packet.duration
                    packet.pts, packet.dts = packet.pts + offset, packet.dts + offset
                    if retime:
                        retime(packet)
                    packet.stream = stream
                    output.mux(packet)
                start += len(packets)
    return file.getvalue()


def every_frame(data):
    """The frames as transformers' PyAV reader decodes them: in turn, and as they are stored."""
    with av.open(io.BytesIO(data)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def tone(seconds=1.0, rate=16_000, channels=1, hertz=440):
    """16-bit samples, channels by time. Each channel has its own pitch."""
    time = np.arange(round(seconds * rate)) / rate
    pitches = hertz * (1 + np.arange(channels)[:, None] / 4)
    return (np.sin(2 * np.pi * pitches * time) * 12_000).astype(np.int16)


SOUND_CODECS = {
    "wav": "pcm_s16le",
    "mp3": "libmp3lame",
    "flac": "flac",
    "ogg": "libopus",
    "webm": "libopus",
    "mp4": "aac",
}


def audio(
    seconds=1.0,
    rate=16_000,
    channels=1,
    *,
    container="wav",
    codec=None,
    hertz=440,
    options=None,
    container_options=None,
    live=False,
    cover=False,
):
    """The bytes of a file that holds `tone`."""
    layout = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}.get(channels, f"{channels} channels")
    file = Pipe() if live else io.BytesIO()
    with av.open(file, "w", format=container, container_options=container_options) as output:
        codec = codec or SOUND_CODECS[container]
        stream = output.add_stream(codec, rate=rate, layout=layout, options=options)
        if cover:
            _add_cover_art(output)
        interleaved = tone(seconds, rate, channels, hertz).T.reshape(1, -1).copy()
        frame = av.AudioFrame.from_ndarray(interleaved, format="s16", layout=layout)
        frame.rate, frame.pts = rate, 0
        output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


def with_audio(video_file, *wav_files):
    """A video with the samples of these files, one after another."""
    file = io.BytesIO()
    with av.open(file, "w", format="mov") as output, av.open(io.BytesIO(video_file)) as source:
        frames = output.add_stream_from_template(source.streams.video[0])
        sound = output.add_stream("pcm_s16le", rate=16_000, layout="mono")
        for packet in (packet for packet in source.demux() if packet.size):
            packet.stream = frames
            output.mux(packet)
        for wav_file in wav_files:
            with av.open(io.BytesIO(wav_file)) as part:
                for frame in part.decode():
                    frame.pts = None
                    output.mux(sound.encode(frame))
    return file.getvalue()


def _add_cover_art(output):
    stream = output.add_stream("png", width=64, height=48, pix_fmt="rgb24")
    stream.disposition = av.stream.Disposition.attached_pic
    output.mux(stream.encode(av.VideoFrame.from_ndarray(picture(0), format="rgb24")))
    output.mux(stream.encode(None))
