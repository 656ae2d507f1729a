"""Sends a request's large files to an encoder in pieces, so that neither end copies them whole."""

import asyncio
import io
from collections.abc import AsyncIterator, Iterable, Iterator

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.heap import LARGE_BYTES, trim_heap
from triptych.settings import MIB

PIECE_BYTES = MIB


def in_pieces(
    request: pb.EncodeRequest, files: Iterable[bytes]
) -> Iterator[pb.EncodeInPiecesRequest]:
    yield pb.EncodeInPiecesRequest(request=request)
    for file in files:
        yield pb.EncodeInPiecesRequest(new_file=file[:PIECE_BYTES])
        for start in range(PIECE_BYTES, len(file), PIECE_BYTES):
            yield pb.EncodeInPiecesRequest(more=file[start : start + PIECE_BYTES])


async def join_pieces(
    pieces: AsyncIterator[pb.EncodeInPiecesRequest], most_bytes: int
) -> tuple[pb.EncodeRequest, list[bytes]]:
    request = (await anext(pieces, pb.EncodeInPiecesRequest())).request
    files: list[io.BytesIO] = []
    size = 0
    async for piece in pieces:
        if piece.HasField("new_file") and len(files) < len(request.images):
            files.append(io.BytesIO())
        elif not (files and piece.HasField("more")):
            raise InvalidRequest("a piece is out of place, or begins one file too many")
        size += files[-1].write(piece.new_file or piece.more)
        if size > most_bytes:
            raise InvalidRequest(f"the files are over {most_bytes} bytes (--max-request-bytes)")
    if size > LARGE_BYTES:
        await asyncio.to_thread(trim_heap)  # of the room that the files have outgrown
    return request, [file.getvalue() for file in files]
