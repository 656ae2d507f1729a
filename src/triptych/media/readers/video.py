"""Reads a video's header and its sampled frames. Call these through a `ReaderPool`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from av import VideoFrame, VideoStream
from av.container import InputContainer
from av.stream import Disposition
from numpy.typing import NDArray

from triptych.errors import InvalidRequest
from triptych.media.colour_spaces import ColourSpace
from triptych.media.readers.containers import opening
from triptych.media.readers.containers.opening import (
    checked_format,
    default_track,
    identified_format,
    open_container,
)
from triptych.media.readers.frames import (
    FrameFinder,
    UnexpectedFrame,
    by_counting,
    by_seeking,
    first_frame,
    strict_decoder,
)
from triptych.media.readers.headers import VideoHeader
from triptych.media.readers.orientation import Orientation
from triptych.media.readers.timeline import Timeline, VideoPacket, packets_of, read_timeline

FORMATS = (
    opening.MP4,
    opening.MATROSKA,
    opening.AVI,
    opening.MPEG_TS,
    opening.MPEG_PS,
    opening.GIF,
)
USUAL_FPS = 25.0  # for a single frame that has no duration
MOST_STRETCH = 4  # beyond this, a pixel's aspect ratio is junk


@dataclass(frozen=True)
class Presentation:
    """What a player does to a track's frames before it shows them."""

    size: tuple[int, int]  # in square pixels, before it is turned
    orientation: Orientation
    colour_space: ColourSpace | None

    @classmethod
    def of(cls, stream: VideoStream, first: VideoFrame) -> Self:
        """Much of this is told only inside the codec's own data."""
        aspect = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1
        if not 1 / MOST_STRETCH <= aspect <= MOST_STRETCH:
            aspect = 1
        size = round(first.width * max(aspect, 1)), round(first.height / min(aspect, 1))
        orientation = Orientation()
        if matrix := first.side_data.get("DISPLAYMATRIX"):
            orientation = Orientation.nearest_to(
                np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2]
            )
        return cls(size, orientation, ColourSpace.named(first.color_primaries, first.color_trc))

    def show(self, frame: VideoFrame) -> NDArray[np.uint8]:
        width, height = self.size
        depth = "rgb48le" if self.colour_space else "rgb24"
        pixels: NDArray[Any] = frame.to_ndarray(format=depth, width=width, height=height)
        return self.orientation.upright(
            self.colour_space.to_srgb(pixels) if self.colour_space else pixels
        )


def read_video_header(data: bytes) -> VideoHeader:
    with open_container(data, checked_format(data, FORMATS)) as container:
        stream = default_track(tracks := _video_tracks(container))
        timeline = read_timeline(container, stream)
        fps, has_audio = _fps(stream, timeline), bool(container.streams.audio)
        track = tracks.index(stream)
    shown, stored_size = _presentation(data)
    is_corrected = track or shown.colour_space or shown.size != stored_size
    return VideoHeader(
        size=shown.orientation.upright_size(*shown.size),
        frames=len(timeline.times),
        fps=fps,
        seconds=len(timeline.times) / fps,
        times=tuple(timeline.times),
        corrections=f" track {track} as shown" if is_corrected else "",
        has_audio=has_audio,
    )


def read_frames(data: bytes, indices: Sequence[int]) -> list[NDArray[np.uint8]]:
    """The frames of those numbers, as upright RGB of the header's size: height by width by 3."""
    with open_container(data, checked_format(data, FORMATS)) as container:
        timeline = read_timeline(container, default_track(_video_tracks(container)))
    count = len(timeline.times)
    wanted = {int(index) for index in indices}
    if outside := [index for index in wanted if not 0 <= index < count]:
        raise InvalidRequest(f"it has {count} frames, so there is no frame {outside[0]}")
    shown, _ = _presentation(data)

    def decode(find: FrameFinder) -> list[NDArray[np.uint8]]:
        with _decoding(data) as (packets, stream):
            found = find(packets, strict_decoder(stream), timeline, wanted)
            frames = {index: shown.show(frame) for index, frame in found}
        return [frames[int(index)] for index in indices]

    with suppress(UnexpectedFrame):
        return decode(by_seeking)
    # An undamaged file can mark keyframes that need earlier pictures, or have timestamps in the
    # order stored. Counting the frames from the start is right for those too.
    try:
        return decode(by_counting)
    except UnexpectedFrame as error:
        raise InvalidRequest(f"it is damaged: {error}") from None


def _presentation(data: bytes) -> tuple[Presentation, tuple[int, int]]:
    """With the size of the first frame as it is stored."""
    with _decoding(data) as (packets, stream):
        first = first_frame(packets, stream)
        return Presentation.of(stream, first), (first.width, first.height)


@contextmanager
def _decoding(data: bytes) -> Iterator[tuple[Iterator[VideoPacket], VideoStream]]:
    with open_container(data, identified_format(data, FORMATS)) as container:
        stream = default_track(_video_tracks(container))
        yield packets_of(container, stream), stream


def _video_tracks(container: InputContainer) -> list[VideoStream]:
    stills = Disposition.attached_pic | Disposition.timed_thumbnails  # cover art and chapters
    if not (tracks := [each for each in container.streams.video if not each.disposition & stills]):
        raise InvalidRequest("it has no video track")
    if default_track(tracks).codec_context is None:
        raise InvalidRequest("its video codec is not supported")
    return tracks


def _fps(stream: VideoStream, timeline: Timeline) -> float:
    """The declared rate, which transformers uses, if the frames bear it out. Else their mean."""
    frames = len(timeline.times)
    declared = float(stream.average_rate or 0)
    if declared and abs(timeline.seconds * declared - frames) <= 1:
        return declared
    return frames / timeline.seconds if timeline.seconds > 0 else USUAL_FPS
