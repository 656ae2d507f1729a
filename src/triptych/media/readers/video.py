"""Reads a video's header and its sampled frames. Call these through a `ReaderPool`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import av
import numpy as np
from av import VideoFrame, VideoStream
from av.container import InputContainer
from av.stream import Disposition
from numpy.typing import NDArray

from triptych.errors import InvalidRequest
from triptych.media.readers.containers import matroska, mp4
from triptych.media.readers.containers.opening import (
    MATROSKA,
    MP4,
    ContainerFormat,
    checked_format,
    open_container,
)
from triptych.media.readers.containers.orientation import Orientation
from triptych.media.readers.timeline import Timeline, VideoPacket, packets_of, read_timeline

FORMATS = (MP4, MATROSKA)
# Each thread holds pictures of its own, and the encoder needs cores too.
DECODER_THREADS = min(4, len(os.sched_getaffinity(0)))
# A call's recording may grow beyond the size that its header declares, but not without bound.
MOST_UNDECLARED_PIXELS = 4096 * 2304
USUAL_FPS = 25.0  # for a single frame that has no duration


@dataclass(frozen=True)
class VideoHeader:
    """What can be known of a video without decoding it."""

    size: tuple[int, int]  # upright, as width and height
    frames: int
    fps: float  # the mean, if the rate varies
    seconds: float
    # When each frame appears, in seconds. It is `index / fps` only at a constant rate.
    times: tuple[float, ...] = field(repr=False)


@dataclass(frozen=True)
class VideoTrack:
    """A file's first video track."""

    container_format: ContainerFormat
    stored_size: tuple[int, int]
    orientation: Orientation
    timeline: Timeline
    fps: float


class UnexpectedFrame(Exception):
    """The decoder did not give the frame that the timestamps promised, or not a sound one."""


def read_video_header(data: bytes) -> VideoHeader:
    track = _read_track(data)
    times = tuple(track.timeline.times)
    size = track.orientation.upright_size(*track.stored_size)
    return VideoHeader(size, len(times), track.fps, len(times) / track.fps, times)


def read_frames(data: bytes, indices: Sequence[int]) -> list[NDArray[np.uint8]]:
    """The frames of those numbers, as upright RGB of the header's size: height by width by 3."""
    track = _read_track(data)
    count = len(track.timeline.times)
    wanted = {int(index) for index in indices}
    if outside := [index for index in wanted if not 0 <= index < count]:
        raise InvalidRequest(f"it has {count} frames, so there is no frame {outside[0]}")
    try:
        pictures = _decode(data, track, wanted, seek=True)
    except UnexpectedFrame:
        # Sound files can mark keyframes that need earlier pictures, or have timestamps in the
        # order stored. Counting the frames from the start is right for those too.
        pictures = None
    try:
        pictures = pictures or _decode(data, track, wanted, seek=False)
    except UnexpectedFrame as error:
        raise InvalidRequest(f"it is damaged: {error}") from None
    return [pictures[int(index)] for index in indices]


def _read_track(data: bytes) -> VideoTrack:
    container_format = checked_format(data, FORMATS)
    with open_container(data, container_format, probe=False) as container:
        stream = _video_stream(container)
        size = stream.width, stream.height
        if container_format is MP4:
            size = size if all(size) else mp4.stored_size(data, stream.id)
            orientation = mp4.orientation(data, stream.id)
        else:
            orientation = matroska.orientation(data)
        if not all(size):
            raise InvalidRequest("it is damaged: it does not give its width and height")
        timeline = read_timeline(container, stream)
        return VideoTrack(container_format, size, orientation, timeline, _fps(stream, timeline))


def _video_stream(container: InputContainer) -> VideoStream:
    for stream in container.streams.video:
        if not stream.disposition & Disposition.attached_pic:  # which is cover art
            if stream.codec_context is None:
                raise InvalidRequest("its video codec is not supported")
            return stream
    raise InvalidRequest("it has no video track")


def _fps(stream: VideoStream, timeline: Timeline) -> float:
    """The declared rate, which transformers uses, if the frames bear it out. Else their mean."""
    frames = len(timeline.times)
    declared = float(stream.average_rate or 0)
    if declared and abs(timeline.seconds * declared - frames) <= 1:
        return declared
    return frames / timeline.seconds if timeline.seconds > 0 else USUAL_FPS


def _decode(
    data: bytes, track: VideoTrack, wanted: set[int], *, seek: bool
) -> dict[int, NDArray[np.uint8]]:
    width, height = track.stored_size
    with open_container(data, track.container_format) as container:
        stream = _video_stream(container)
        _set_up_decoder(stream, width * height)
        frames = (_seeking if seek else _counting)(container, stream, track.timeline, wanted)
        return {
            index: track.orientation.upright(_rgb(frame, width, height)) for index, frame in frames
        }


def _set_up_decoder(stream: VideoStream, declared_pixels: int) -> None:
    decoder = stream.codec_context
    decoder.thread_type = "AUTO"
    decoder.thread_count = DECODER_THREADS
    most_pixels = max(2 * declared_pixels, MOST_UNDECLARED_PIXELS)
    # Without `explode`, a decoder paints over the damage that it finds.
    decoder.options = {"err_detect": "crccheck+explode", "max_pixels": str(min(most_pixels, 2**30))}


def _seeking(
    container: InputContainer, stream: VideoStream, timeline: Timeline, wanted: set[int]
) -> Iterator[tuple[int, VideoFrame]]:
    """Decode from the keyframe before each wanted frame, and pass over the packets in between.

    Passing over a packet costs microseconds, and unlike a seek it does not trust the file's index.
    """
    packets = enumerate(packets_of(container, stream))
    frames: Iterator[VideoFrame] = iter(())
    fed = -1  # the last packet that the decoder was given
    first = expected = 0

    def packets_from(start: int) -> Iterator[VideoPacket]:
        nonlocal fed
        for number, packet in packets:
            if number >= start:
                fed = number
                yield _labelled(packet, number, timeline)
            elif packet.has_sidedata("new_extradata"):
                raise UnexpectedFrame("the codec's parameters change")

    for index in sorted(wanted):
        point = timeline.seek_point_for(index)
        if point.packet > fed:
            stream.codec_context.flush_buffers()
            frames = _decoded(stream, packets_from(point.packet))
            first = expected = point.frame
        while expected <= index:
            frame = next(frames, None)
            if frame is not None and (frame.pts or 0) < first:
                continue  # it belongs to the GOP before
            if frame is None or frame.pts != expected or frame.is_corrupt:
                raise UnexpectedFrame(f"frame {expected} cannot be decoded")
            if expected == index:
                yield index, frame
            expected += 1


def _counting(
    container: InputContainer, stream: VideoStream, timeline: Timeline, wanted: set[int]
) -> Iterator[tuple[int, VideoFrame]]:
    """Decode every frame. Only the total shows that none was lost, which would shift the rest."""
    packets = enumerate(packets_of(container, stream))
    count = 0
    for frame in _decoded(stream, (_labelled(each, number, timeline) for number, each in packets)):
        if frame.pts == NOT_SHOWN:
            continue
        if frame.is_corrupt:
            raise UnexpectedFrame(f"frame {count} cannot be decoded")
        if count in wanted:
            yield count, frame
        count += 1
    if count != len(timeline.times):
        raise UnexpectedFrame(f"{count} of its {len(timeline.times)} frames can be decoded")


NOT_SHOWN = -1


def _labelled(packet: VideoPacket, number: int, timeline: Timeline) -> VideoPacket:
    """A decoder copies a packet's timestamp to its frame, so that can carry the frame's number."""
    packet.pts = timeline.frame_of_packet.get(number, NOT_SHOWN)
    return packet


def _decoded(stream: VideoStream, packets: Iterable[VideoPacket]) -> Iterator[VideoFrame]:
    try:
        for packet in packets:
            yield from stream.decode(packet)
        yield from stream.decode(None)
    except av.FFmpegError as error:
        raise UnexpectedFrame(f"a frame cannot be decoded: {error.strerror}") from None


def _rgb(frame: VideoFrame, width: int, height: int) -> NDArray[np.uint8]:
    pixels = frame.to_ndarray(format="rgb24", width=width, height=height)
    return pixels.astype(np.uint8, copy=False)
