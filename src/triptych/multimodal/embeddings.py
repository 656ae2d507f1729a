"""Reads the safetensors files that stand in for images, video and audio.

docs/reference/stored-formats.md describes the format.
"""

import json
import math
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError, deserialize

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.media.pages import select_pages
from triptych.models.digests import with_adapter
from triptych.models.encoders.audio import AudioEncoder
from triptych.models.encoders.placeholders import Placeholders, SampledVideo
from triptych.models.encoders.video import VideoEncoder
from triptych.models.family import Family
from triptych.multimodal.item import MediaItem, TowerInput, Units
from triptych.multimodal.keys import CacheKeys
from triptych.multimodal.processor import MediaProcessor, ReadStore
from triptych.protocol.names import modality_name
from triptych.rpc.admission import Reservation

FORMAT_VERSION = "1"
# Of a file of video or audio, which an earlier release must not take for an image's.
TIMED_FORMAT_VERSION = "2"
MAX_HEADER_BYTES = 65536
# Reading a file copies its values, widens them to float32, and joins its tensors.
READING_BYTES_PER_FILE_BYTE = 5
FLOATS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
INTEGERS = {"I64": "<i8", "I32": "<i4"}


@dataclass(frozen=True)
class EmbeddingFile:
    """The checked contents of a safetensors file that a caller sent in place of an image."""

    rows: NDArray[np.float32]  # embedding rows, as they lie in the embedding pool
    placeholders: Placeholders
    weights_digest: str | None  # of the model that made them, where the file says
    whole_weights_digest: str | None  # likewise; files of the first release have none

    def may_come_from(self, model: pb.ModelIdentity, encoder_digest: str = "") -> bool:
        if self.whole_weights_digest is not None:
            ours = with_adapter(model.whole_weights_digest, encoder_digest)
            return self.whole_weights_digest == ours
        return self.weights_digest in (None, with_adapter(model.weights_digest, encoder_digest))


class EmbeddingsProcessor(MediaProcessor):
    """A file of embeddings, which stands for an item and skips the tower."""

    async def measure(self, memory: Reservation) -> list[MediaItem]:
        file, context = self.file, self.context

        def read() -> tuple[EmbeddingFile, MediaItem]:
            select_pages(file.pages, count=1, most=1)
            embeddings = read_embedding_file(self.data, context.family, file.modality)
            if not file.modality:
                file.resolution.check_tokens(embeddings.placeholders)
            message = pb.Image(detail=file.detail, modality=file.modality)
            key = CacheKeys(self.data).of(message)
            return embeddings, MediaItem(self, message, embeddings.placeholders, key)

        with await context.pixel_memory.take(READING_BYTES_PER_FILE_BYTE * len(self.data), memory):
            embeddings, item = await context.run(read)
        if context.model:  # a gateway has no use for them
            self._embeddings = embeddings
            memory.add_regardless(embeddings.rows.nbytes)
        return [item]

    def memory_bytes(self, units: Units) -> int:
        return 0  # they were counted when they were measured

    async def pixels(self, units: Units, read_store: ReadStore) -> list[tuple[bytes, TowerInput]]:
        model = self.context.model
        if model and not self._embeddings.may_come_from(model, units.encoder_digest):
            raise InvalidRequest("its embeddings were made with other weights")
        return [(units.key, self._embeddings.rows)]


def file_metadata(
    placeholders: Placeholders, weights_digest: str, whole_weights_digest: str
) -> dict[str, str]:
    metadata = {
        "triptych_format": TIMED_FORMAT_VERSION if placeholders.modality else FORMAT_VERSION,
        "weights_digest": weights_digest,
        "whole_weights_digest": whole_weights_digest,
    }
    if placeholders.modality:
        metadata["modality"] = modality_name(placeholders.modality)
    if placeholders.video:
        metadata["video"] = json.dumps(asdict(placeholders.video), separators=(",", ":"))
    return metadata


def read_embedding_file(
    data: bytes, family: Family, modality: "pb.Modality.ValueType" = pb.MODALITY_UNSPECIFIED
) -> EmbeddingFile:
    tensors, metadata = _parse(data)
    held = metadata["modality"][:20] if _is_timed(metadata) else "image"
    wanted = modality_name(modality)
    if held != wanted:
        raise InvalidRequest(f"it holds {held} embeddings, but was sent as {wanted}")
    grid_name = family.encoder(modality).grid_name
    _check_tensor_names(tensors, family, grid_name)
    row_count = next(iter(tensors["embeddings"]["shape"]), 0)
    columns = [
        _floats(name, tensors[name], (row_count, *shape))
        for name, shape in family.embedding_shapes.items()
    ]
    grid = _integers(grid_name, tensors[grid_name]) if grid_name else ()
    if not row_count:
        placeholders = None
    elif modality:
        placeholders = _expand_timed(family, modality, row_count, metadata)
    else:
        placeholders = family.images.expand_embeddings(row_count, grid)
    if not placeholders or placeholders.rows != row_count:
        beside = f" and {grid_name} {list(grid)}" if grid_name else ""
        beside += " and such frames" if modality == pb.MODALITY_VIDEO else ""
        raise InvalidRequest(f"no {family.title} {wanted} has {row_count} rows{beside}")
    digests = metadata.get("weights_digest"), metadata.get("whole_weights_digest")
    return EmbeddingFile(np.concatenate(columns, axis=1), placeholders, *digests)


def _is_timed(metadata: dict[str, str]) -> bool:
    return metadata.get("triptych_format") == TIMED_FORMAT_VERSION and "modality" in metadata


def _expand_timed(
    family: Family, modality: "pb.Modality.ValueType", rows: int, metadata: dict[str, str]
) -> Placeholders | None:
    if modality == pb.MODALITY_AUDIO:
        audio = family.encoder_of(AudioEncoder)
        return audio.expand(rows) if rows <= audio.count_rows(audio.most_samples) else None
    video = _read_video(metadata.get("video", ""))
    encoder = family.encoder_of(VideoEncoder)
    return encoder.expand(video) if encoder.count_rows(video) == rows else None


def _read_video(text: str) -> SampledVideo:
    with suppress(ValidationError):
        if (video := TypeAdapter(SampledVideo).validate_json(text)).is_possible:
            return video
    raise InvalidRequest("its metadata does not describe a video")


def _parse(data: bytes) -> tuple[dict[str, Any], dict[str, str]]:
    """Return a file's tensors and its metadata, if this release can read its format."""
    header_bytes = int.from_bytes(data[:8], "little")
    if header_bytes > MAX_HEADER_BYTES:
        raise InvalidRequest(f"its safetensors header is over {MAX_HEADER_BYTES} bytes")
    try:
        tensors: dict[str, Any] = dict(deserialize(data))
    except SafetensorError as error:
        raise InvalidRequest(f"it is not a whole safetensors file: {error}") from None
    metadata = json.loads(data[8 : 8 + header_bytes]).get("__metadata__") or {}
    version = metadata.get("triptych_format", FORMAT_VERSION)
    if version != FORMAT_VERSION and not _is_timed(metadata):
        raise InvalidRequest(f"its format version {version[:20]} needs a later Triptych")
    return tensors, metadata


def _check_tensor_names(tensors: dict[str, Any], family: Family, grid_name: str) -> None:
    expected = list(family.embedding_shapes)
    if grid_name:
        expected.append(grid_name)
    if sorted(tensors) != sorted(expected):
        raise InvalidRequest(
            f"{family.title} needs the tensors {expected}, not {str(sorted(tensors))[:200]}"
        )


def _floats(name: str, tensor: dict[str, Any], shape: tuple[int, ...]) -> NDArray[np.float32]:
    if tuple(tensor["shape"]) != shape:
        wanted = ", ".join(map(str, shape[1:]))
        raise InvalidRequest(f"{name} must have the shape [rows, {wanted}], not {tensor['shape']}")
    if tensor["dtype"] not in FLOATS:
        raise InvalidRequest(f"{name} must be one of {', '.join(FLOATS)}, not {tensor['dtype']}")
    values = np.frombuffer(tensor["data"], FLOATS[tensor["dtype"]])
    if tensor["dtype"] == "BF16":  # the upper half of a float32; NumPy has no such type
        values = (values.astype(np.uint32) << 16).view(np.float32)
    if not np.isfinite(values).all():
        raise InvalidRequest(f"{name} holds values that are not finite")
    return values.astype(np.float32, copy=False).reshape(shape[0], math.prod(shape[1:]))


def _integers(name: str, tensor: dict[str, Any]) -> tuple[int, ...]:
    if tensor["dtype"] not in INTEGERS or math.prod(tensor["shape"]) > 3:
        raise InvalidRequest(f"{name} must be one image's grid, in {' or '.join(INTEGERS)}")
    return tuple(np.frombuffer(tensor["data"], INTEGERS[tensor["dtype"]]).tolist())
