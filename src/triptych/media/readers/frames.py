"""Decodes a video's wanted frames, and makes sure that each is the frame that was asked for."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain

from av import FFmpegError, VideoCodecContext, VideoFrame, VideoStream

from triptych.errors import InvalidRequest
from triptych.media.readers.timeline import Timeline, VideoPacket

NumberedFrames = Iterator[tuple[int, VideoFrame]]
FrameFinder = Callable[
    [Iterable[VideoPacket], VideoCodecContext, Timeline, set[int]], NumberedFrames
]

# Each thread holds pictures of its own, and the encoder needs cores too.
DECODER_THREADS = min(4, len(os.sched_getaffinity(0)))
# A call's recording may grow beyond the size that its header declares, but not without bound.
MOST_UNDECLARED_PIXELS = 4096 * 2304
NOT_SHOWN = -1


class UnexpectedFrame(Exception):
    """The decoder gave a damaged frame, or another one than the timestamps promised."""


def strict_decoder(stream: VideoStream) -> VideoCodecContext:
    """A decoder for the stream that reports all the damage it can."""
    decoder = stream.codec_context
    # FFmpeg's own for VP9 gives the same pixels, and hardly ever reports any. This has only 8 bits.
    if decoder.name == "vp9" and decoder.pix_fmt == "yuv420p":
        decoder = VideoCodecContext.create("libvpx-vp9", "r")
    return _set_up(decoder, stream, "AUTO")


def first_frame(packets: Iterable[VideoPacket], stream: VideoStream) -> VideoFrame:
    # The stream's own decoder passes on what the container says. It reads no further than it must.
    decoder = _set_up(stream.codec_context, stream, "SLICE")
    for packet in chain(packets, [None]):
        with suppress(FFmpegError):  # which counts only if a sampled frame depends on it
            for frame in decoder.decode(packet):
                return frame
    raise InvalidRequest("it is damaged: its first frame cannot be decoded")


def _set_up(decoder: VideoCodecContext, stream: VideoStream, threads: str) -> VideoCodecContext:
    decoder.thread_type = threads
    decoder.thread_count = DECODER_THREADS
    most_pixels = min(max(2 * stream.width * stream.height, MOST_UNDECLARED_PIXELS), 2**30)
    # Without `explode`, a decoder paints over the damage that it finds. H.264's marks such a
    # frame as corrupt, and with `explode` it could not start at an open GOP.
    checks = "crccheck" if decoder.name == "h264" else "crccheck+explode"
    decoder.options = {"err_detect": checks, "max_pixels": str(most_pixels)}
    return decoder


def by_seeking(
    packets: Iterable[VideoPacket], decoder: VideoCodecContext, timeline: Timeline, wanted: set[int]
) -> NumberedFrames:
    """Decode from the keyframe before each wanted frame, and pass over the packets in between.

    Passing over a packet costs microseconds, and does not depend on the file's index, which a
    browser's recording lacks.
    """
    numbered = _numbered(packets, timeline)
    last_fed = -1
    is_draining = False

    def packets_from(start: int) -> Iterator[VideoPacket]:
        nonlocal last_fed
        for number, packet in numbered:
            if number >= start:
                last_fed = number
                yield packet
                if is_draining:
                    return
            elif packet.has_sidedata("new_extradata"):
                raise UnexpectedFrame("the decoder would miss a change of its parameters")

    decoded: Iterator[VideoFrame] = iter(())

    def check_the_rest() -> None:
        """A frame may depend on a later one, whose damage shows only when that comes out."""
        nonlocal is_draining
        is_draining = True
        if any(frame.is_corrupt for frame in decoded):
            raise UnexpectedFrame("a frame cannot be decoded")
        is_draining = False

    for index in sorted(wanted):
        point = timeline.seek_point_for(index)
        if point.packet > last_fed:
            check_the_rest()
            decoder.flush_buffers()
            decoded = _decoded(decoder, packets_from(point.packet))
            frames = _consecutive(decoded, point.frame)
        yield next((number, frame) for number, frame in frames if number == index)
    check_the_rest()


def by_counting(
    packets: Iterable[VideoPacket], decoder: VideoCodecContext, timeline: Timeline, wanted: set[int]
) -> NumberedFrames:
    """Decode every frame. Only the total shows that none was lost, which would shift the rest."""
    count = 0
    for frame in _decoded(decoder, (packet for _, packet in _numbered(packets, timeline))):
        if frame.pts == NOT_SHOWN:
            continue
        if frame.is_corrupt:
            raise UnexpectedFrame(f"frame {count} cannot be decoded")
        if count in wanted:
            yield count, frame
        count += 1
    if count != len(timeline.times):
        raise UnexpectedFrame(f"only {count} of its {len(timeline.times)} frames can be decoded")


def _numbered(
    packets: Iterable[VideoPacket], timeline: Timeline
) -> Iterator[tuple[int, VideoPacket]]:
    """A decoder copies a packet's timestamp to its frame, so we put the frame's number there."""
    for number, packet in enumerate(packets):
        packet.pts = timeline.frame_of_packet.get(number, NOT_SHOWN)
        yield number, packet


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


def _decoded(decoder: VideoCodecContext, packets: Iterable[VideoPacket]) -> Iterator[VideoFrame]:
    try:
        for packet in packets:
            yield from decoder.decode(packet)
        yield from decoder.decode(None)
    except FFmpegError as error:
        raise UnexpectedFrame(f"a frame cannot be decoded: {error.strerror}") from None
