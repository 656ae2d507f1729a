"""Numbers a video's frames from its packets alone, as a player would count them."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from av import Packet, VideoStream
from av.container import InputContainer

from triptych.errors import InvalidRequest

VideoPacket: TypeAlias = "Packet[VideoStream]"  # generic only to a type checker

VP8_SHOW_FRAME = 0x10
BROADCAST_FORMATS = ("mpegts", "mpeg")
LONGEST_BROADCAST_GAP_SECONDS = 10  # as FFmpeg's own command allows


class SeekPoint(NamedTuple):
    """A packet at which a decoder can start, and the first frame that it then gives."""

    frame: int
    packet: int


@dataclass(frozen=True)
class Timeline:
    """A video's frames in the order shown. Packets are numbered in the order stored."""

    times: list[float]  # seconds from the first frame
    seconds: float
    frame_of_packet: dict[int, int]  # a packet that is never shown has none
    seek_points: list[SeekPoint]

    def seek_point_for(self, frame: int) -> SeekPoint:
        after = bisect.bisect_right(self.seek_points, frame, key=lambda point: point.frame)
        return self.seek_points[after - 1]


def packets_of(container: InputContainer, stream: VideoStream) -> Iterator[VideoPacket]:
    """The packets from the first keyframe on, since those before it cannot be decoded."""
    has_started = False
    for packet in container.demux(stream):
        if container.format.name in BROADCAST_FORMATS:
            packet.is_corrupt = False  # a join looks like a loss, so the decoder must judge
        if packet.is_corrupt:
            raise InvalidRequest("it is truncated: a frame's data is incomplete")
        has_started = has_started or packet.is_keyframe
        if has_started and packet.size:
            yield packet


def read_timeline(packets: list[VideoPacket], demuxer: str) -> Timeline:
    shown: list[tuple[int, int, int]] = []  # each frame's timestamp, packet and duration
    keyframes: list[int] = []
    start = 0
    for number, (pts, packet) in enumerate(_timed(packets, demuxer)):
        if number == 0:
            start = pts
        # A video that was cut at an open GOP keeps frames which need pictures from before the cut.
        if pts >= start and not _is_hidden(packet):
            shown.append((pts, number, packet.duration or 0))
            if packet.is_keyframe:
                keyframes.append(number)
    if not shown:
        raise InvalidRequest("it has no frames")
    shown.sort()
    frame_of_packet = {number: frame for frame, (_, number, _) in enumerate(shown)}
    seek_points = {SeekPoint(0, 0), *(SeekPoint(frame_of_packet[key], key) for key in keyframes)}

    tick = packets[0].time_base or Fraction(0)
    times = [(pts - shown[0][0]) * tick.numerator / tick.denominator for pts, _, _ in shown]
    mean_duration = times[-1] / max(1, len(times) - 1)
    last_duration = float(shown[-1][2] * tick) or mean_duration
    return Timeline(times, times[-1] + last_duration, frame_of_packet, sorted(seek_points))


def _timed(packets: list[VideoPacket], demuxer: str) -> Iterator[tuple[int, VideoPacket]]:
    """Each packet with its time. In a stream that was joined from parts, the clock starts again."""
    shift, last = 0, None
    for packet in packets:
        # AVI keeps only the order of decoding.
        pts = packet.dts if demuxer == "avi" or packet.pts is None else packet.pts
        if pts is None:
            raise InvalidRequest("it is damaged: a frame has no timestamp")
        if demuxer in BROADCAST_FORMATS and packet.dts is not None:
            longest_gap = LONGEST_BROADCAST_GAP_SECONDS / (packet.time_base or 1)
            if last is not None and not 0 <= packet.dts - last <= longest_gap:
                shift += last + (packet.duration or 1) - packet.dts
            last = packet.dts
        yield pts + shift, packet


def _is_hidden(packet: VideoPacket) -> bool:
    """Whether an edit list cuts it out, or it is a picture that VP8 keeps only to refer to."""
    if packet.stream.codec_context.name == "vp8" and not memoryview(packet)[0] & VP8_SHOW_FRAME:
        return True
    return packet.is_discard
