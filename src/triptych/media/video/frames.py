"""Decodes a video's wanted frames, and makes sure that each is the frame that was asked for."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby, takewhile

from av import FFmpegError, VideoCodecContext, VideoFrame, VideoStream

from triptych.errors import InvalidRequest
from triptych.media.video.timeline import Timeline, VideoPacket

NumberedFrames = Iterator[tuple[int, VideoFrame]]

# Each thread holds pictures of its own, and the encoder needs cores too.
DECODER_THREADS = min(4, len(os.sched_getaffinity(0)))
# A call's recording may grow beyond the size that its header declares, but not without bound.
MOST_UNDECLARED_PIXELS = 4096 * 2304
NOT_SHOWN = -1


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
        self._is_draining = False
        self._decoder = decoder = stream.codec_context
        # FFmpeg's own for VP9 gives the same pixels, and hardly ever reports any. This has 8 bits.
        if decoder.name == "vp9" and decoder.pix_fmt == "yuv420p":
            self._decoder = _set_up(VideoCodecContext.create("libvpx-vp9", "r"), stream)
        for number, packet in enumerate(packets):  # a decoder copies this to the packet's frame
            packet.pts = timeline.frame_of_packet.get(number, NOT_SHOWN)
        self._changes_parameters = any(each.has_sidedata("new_extradata") for each in packets)

    def by_seeking(self, wanted: set[int]) -> NumberedFrames:
        """Decode only from the keyframe before each wanted frame, up to that frame."""
        if self._changes_parameters:
            raise UnexpectedFrame("the decoder would miss a change of its parameters")
        for point, group in groupby(sorted(wanted), self._timeline.seek_point_for):
            indices = list(group)
            self._is_draining = False
            following = (self._packets[at] for at in range(point.packet, len(self._packets)))
            decoded = self._decode(takewhile(lambda _: not self._is_draining, following))
            frames = _consecutive(decoded, point.frame)
            for index in indices:
                yield next((number, frame) for number, frame in frames if number == index)
            # A frame may depend on a later one, whose damage shows only when that comes out.
            self._is_draining = True
            if any(frame.is_corrupt for frame in decoded):
                raise UnexpectedFrame("a frame cannot be decoded")

    def by_counting(self, wanted: set[int]) -> NumberedFrames:
        """Decode them all. Only the total shows that none was lost, which would shift the rest."""
        count, total = 0, len(self._timeline.times)
        for frame in self._decode(self._packets):
            if frame.pts == NOT_SHOWN:
                continue
            if frame.is_corrupt:
                raise UnexpectedFrame(f"frame {count} cannot be decoded")
            if count in wanted:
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
