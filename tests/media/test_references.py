"""A file that names other files or URLs never makes the decoder open them."""

import io
import socket
import struct

import pytest

from tests.support import clips
from tests.support.readers import read_audio, read_frames
from triptych.errors import InvalidRequest
from triptych.media.containers.opening import open_container

HLS = "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{}\n#EXT-X-ENDLIST\n"
CONCAT = "ffconcat version 1.0\nfile '{}'\n"
DASH = '<?xml version="1.0"?>\n<MPD><Period><BaseURL>{}</BaseURL></Period></MPD>'


@pytest.fixture
def targets(tmp_path, monkeypatch):
    """Names of a real clip, and of a server that must get no connection."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.mp4").write_bytes(clips.video(4))
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/private.mp4"
        yield ["private.mp4", str(tmp_path / "private.mp4"), url]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("playlist", [HLS, CONCAT, DASH])
def test_a_playlist_is_refused(playlist, targets):
    for target in targets:
        data = playlist.format(target).encode()
        with pytest.raises(InvalidRequest, match="it is a playlist"):
            read_frames(data, [0])
        with pytest.raises(InvalidRequest, match="it is a playlist"):
            read_audio(data, 16_000)
        with pytest.raises(InvalidRequest):
            read_frames(b"\0\0\0\x08ftyp" + data, [0])


def test_even_a_playlists_own_demuxer_could_open_nothing(targets):
    data = CONCAT.format(targets[0]).encode()
    with pytest.raises(InvalidRequest), open_container(io.BytesIO(data), {"concat": "a playlist"}):
        pass


def with_reference(movie, target):
    """The movie with its samples said to be at `target`. Its index is last, so no offset moves."""
    entry = struct.pack(">I4sI", 13 + len(target), b"url ", 0) + target.encode() + b"\0"
    data = bytearray(movie)
    index = data.rindex(b"moov")
    for kind in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        start = data.index(kind, index) - 4
        size = int.from_bytes(data[start : start + 4])
        data[start : start + 4] = (size + len(entry) - 12).to_bytes(4)
    data[start + 16 : start + 28] = entry
    return bytes(data)


def test_a_movie_whose_samples_are_elsewhere_is_refused(targets):
    for target in targets:
        with pytest.raises(InvalidRequest, match="it refers to another file"):
            read_frames(with_reference(clips.video(4, container="mov"), target), [0])
