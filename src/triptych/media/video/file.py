"""Reads a video's header and its sampled frames."""

import io
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from av import VideoStream
from av.container import InputContainer
from av.stream import Disposition
from numpy.typing import NDArray

from triptych.errors import InvalidRequest
from triptych.media.containers.opening import (
    VIDEO_FORMATS,
    default_track,
    open_container,
    refusing_damage,
)
from triptych.media.headers import VideoHeader
from triptych.media.video.frames import (
    DECODER_THREADS,
    FrameReader,
    NumberedFrames,
    UnexpectedFrame,
    first_frame,
)
from triptych.media.video.presentation import Presentation
from triptych.media.video.timeline import Timeline, packets_of, read_timeline

USUAL_FPS = 25.0  # for a single frame that has no duration


class VideoFile:
    """A video's default track, as packets that are read once. Use it through a `ReaderFile`."""

    threads = DECODER_THREADS

    @refusing_damage()
    def __init__(self, data: bytes) -> None:
        with io.BytesIO(data) as file:  # closed, so that only the packets stay in memory
            self._container = container = open_container(file, VIDEO_FORMATS)
            stream = default_track(tracks := _video_tracks(container))
            packets = list(packets_of(container, stream))
        timeline = read_timeline(packets, container.format.name)
        first = first_frame(packets, stream)
        self._shown = shown = Presentation.of(stream, first)
        self._reader = FrameReader(packets, stream, timeline)
        track, fps = tracks.index(stream), _fps(stream, timeline)
        is_corrected = track or shown.colour_space or shown.size != (first.width, first.height)
        self._header = VideoHeader(
            size=shown.orientation.upright_size(*shown.size),
            frames=len(timeline.times),
            fps=fps,
            seconds=len(timeline.times) / fps,
            times=tuple(timeline.times),
            corrections=f" track {track} as shown" if is_corrected else "",
            has_audio=bool(container.streams.audio),
        )

    def header(self) -> VideoHeader:
        return self._header

    @refusing_damage()
    def frames(self, indices: Sequence[int]) -> list[NDArray[np.uint8]]:
        """Those of these numbers, as upright RGB of the header's size: height by width by 3."""
        count, wanted = self._header.frames, {int(index) for index in indices}
        if outside := [index for index in wanted if not 0 <= index < count]:
            raise InvalidRequest(f"it has {count} frames, so there is no frame {outside[0]}")

        def show(found: NumberedFrames) -> list[NDArray[np.uint8]]:
            frames = {index: self._shown.show(frame) for index, frame in found}
            return [frames[int(index)] for index in indices]

        with suppress(UnexpectedFrame):
            return show(self._reader.by_seeking(wanted))
        # An undamaged file can mark keyframes that need earlier frames, or have timestamps in the
        # order stored. Counting the frames from the start is right for those too.
        try:
            return show(self._reader.by_counting(wanted))
        except UnexpectedFrame as error:
            raise InvalidRequest(f"it is damaged: {error}") from None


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
