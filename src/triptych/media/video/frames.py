"""Decodes a video's wanted frames, and makes sure that each is the frame that was asked for."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, groupby

from av import FFmpegError, VideoCodecContext, VideoFrame, VideoStream

from triptych.errors import InvalidRequest
from triptych.media.video.timeline import SeekPoint, Timeline, VideoPacket

NumberedFrames = Iterator[tuple[int, VideoFrame]]

# Each thread holds pictures of its own, and the encoder needs cores too.
DECODER_THREADS = min(4, len(os.sched_getaffinity(0)))
# A call's recording may grow beyond the size that its header declares, but not without bound.
MOST_UNDECLARED_PIXELS = 4096 * 2304
NOT_SHOWN = -1
MOST_REORDERED_FRAMES = 16


class UnexpectedFrame(Exception):
    """The decoder gave a damaged frame, or another one than the timestamps promised."""


def first_frame(packets: list[VideoPacket], stream: VideoStream) -> VideoFrame:
    """By the stream's own decoder, which passes on what the container says."""
    decoder = _set_up(stream.codec_context, stream)
    for packet in [*packets, None]:
        with suppress(FFmpegError):  # which counts only if a sampled frame depends on it
            for frame in decoder.decode(packet):
                return frame
    raise InvalidRequest("it is damaged: its first frame cannot be decoded")


class FrameReader:
    """A decoder that reports all the damage it can, with the two ways of finding frames."""

    def __init__(self, packets: list[VideoPacket], stream: VideoStream, timeline: Timeline) -> None:
        self._packets = packets
        self._timeline = timeline
        self._is_counted = False
        # Where the decoder stands, so that a later call goes on from there.
        self._start: SeekPoint | None = None
        self._frames: NumberedFrames = iter(())
        self._latest: deque[tuple[int, VideoFrame]] = deque(maxlen=MOST_REORDERED_FRAMES)
        self._decoder = decoder = stream.codec_context
        # FFmpeg's own for VP9 gives the same pixels, and hardly ever reports any. This has 8 bits.
        if decoder.name == "vp9" and decoder.pix_fmt == "yuv420p":
            self._decoder = _set_up(VideoCodecContext.create("libvpx-vp9", "r"), stream)
        for number, packet in enumerate(packets):  # a decoder copies this to the packet's frame
            packet.pts = timeline.frame_of_packet.get(number, NOT_SHOWN)
        self._changes_parameters = any(each.has_sidedata("new_extradata") for each in packets)
        # A frame may depend on any that is stored before it, though that be shown later.
        stored = [frame for _, frame in sorted(timeline.frame_of_packet.items())]
        self._last_reference = dict(zip(stored, accumulate(stored, max), strict=True))

    def by_seeking(self, wanted: set[int]) -> NumberedFrames:
        """Decode only from the keyframe before each wanted frame, up to that frame."""
        if self._changes_parameters or self._is_counted:
            raise UnexpectedFrame("the decoder must go through the file from its start")
        for point, group in groupby(sorted(wanted), self._timeline.seek_point_for):
            indices = list(group)
            following = (self._packets[at] for at in range(point.packet, len(self._packets)))
            frames = _consecutive(self._decode(following), point.frame)
            yield from self._go_on(point, frames, indices, self._last_reference[indices[-1]])

    def by_counting(self, wanted: set[int]) -> NumberedFrames:
        """At first it decodes them all, since only the total shows that none was lost."""
        if self._is_counted:
            yield from self._go_on(SeekPoint(0, 0), self._counted(), sorted(wanted), max(wanted))
        else:
            self._start = None
            yield from ((number, frame) for number, frame in self._counted() if number in wanted)
            self._is_counted = True

    def _go_on(
        self, start: SeekPoint, from_start: NumberedFrames, indices: list[int], last: int
    ) -> NumberedFrames:
        """Decode up to frame `last`. Starting afresh for each call would take quadratic time."""
        if start != self._start or indices[0] < self._latest[0][0]:
            self._frames = from_start
            self._latest.clear()
        self._start = None  # unless all goes well
        yield from ((number, frame) for number, frame in self._latest if number in indices)
        while not self._latest or self._latest[-1][0] < last:
            number, frame = next(self._frames)
            if number <= indices[-1]:
                self._latest.clear()
            self._latest.append((number, frame))
            if number in indices:
                yield number, frame
        self._start = start

    def _counted(self) -> NumberedFrames:
        count, total = 0, len(self._timeline.times)
        for frame in self._decode(self._packets):
            if frame.pts == NOT_SHOWN:
                continue
            if frame.is_corrupt:
                raise UnexpectedFrame(f"frame {count} cannot be decoded")
            yield count, frame
            count += 1
        if count != total:
            raise UnexpectedFrame(f"only {count} of its {total} frames can be decoded")

    def _decode(self, packets: Iterable[VideoPacket]) -> Iterator[VideoFrame]:
        self._decoder.flush_buffers()
        try:
            for packet in packets:
                yield from self._decoder.decode(packet)
            yield from self._decoder.decode(None)
        except FFmpegError as error:
            raise UnexpectedFrame(f"a frame cannot be decoded: {error.strerror}") from None


def _set_up(decoder: VideoCodecContext, stream: VideoStream) -> VideoCodecContext:
    decoder.thread_type = "AUTO"
    decoder.thread_count = DECODER_THREADS
    most_pixels = min(max(2 * stream.width * stream.height, MOST_UNDECLARED_PIXELS), 2**30)
    # Without `explode`, a decoder paints over the damage that it finds. H.264's marks such a
    # frame as corrupt, and with `explode` it could not start at an open GOP.
    checks = "crccheck" if decoder.name == "h264" else "crccheck+explode"
    decoder.options = {"err_detect": checks, "max_pixels": str(most_pixels)}
    return decoder


def _consecutive(frames: Iterable[VideoFrame], first: int) -> NumberedFrames:
    """The frames from number `first` on. It raises at a gap, and at their end."""
    expected = first
    for frame in frames:
        if frame.pts is not None and frame.pts < first:
            continue  # it is hidden, or belongs to the GOP before
        if frame.pts != expected or frame.is_corrupt:
            break
        yield expected, frame
        expected += 1
    raise UnexpectedFrame(f"frame {expected} cannot be decoded")
