"""Reads a video's header and its sampled frames. Call these through a `ReaderPool`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from av import VideoStream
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
from triptych.media.readers.frames import (
    FrameFinder,
    UnexpectedFrame,
    by_counting,
    by_seeking,
    set_up_decoder,
)
from triptych.media.readers.headers import VideoHeader
from triptych.media.readers.timeline import Timeline, packets_of, read_timeline

FORMATS = (MP4, MATROSKA)
USUAL_FPS = 25.0  # for a single frame that has no duration


@dataclass(frozen=True)
class VideoTrack:
    """A file's first video track."""

    container_format: ContainerFormat
    stored_size: tuple[int, int]
    orientation: Orientation
    timeline: Timeline
    fps: float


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
        pictures = _decode(data, track, wanted, by_seeking)
    except UnexpectedFrame:
        pictures = None
    if pictures is None:
        # An undamaged file can mark keyframes that need earlier pictures, or have timestamps in
        # the order stored. Counting the frames from the start is right for those too.
        try:
            pictures = _decode(data, track, wanted, by_counting)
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
    data: bytes, track: VideoTrack, wanted: set[int], find: FrameFinder
) -> dict[int, NDArray[np.uint8]]:
    width, height = track.stored_size
    pictures = {}
    with open_container(data, track.container_format) as container:
        stream = _video_stream(container)
        set_up_decoder(stream, width * height)
        for index, frame in find(packets_of(container, stream), stream, track.timeline, wanted):
            pixels = frame.to_ndarray(format="rgb24", width=width, height=height)
            pictures[index] = track.orientation.upright(pixels.astype(np.uint8, copy=False))
    return pictures
