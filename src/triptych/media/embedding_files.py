"""Reads the safetensors files that stand in for images, videos and sounds.

docs/images.md describes the format.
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
from triptych.media.expansion import Expansion, ImageExpander, SampledVideo
from triptych.protocol.names import modality_name

FORMAT_VERSION = "1"
# Of a video's or a sound's file, which an earlier release must not take for an image's.
CLIP_FORMAT_VERSION = "2"
MAX_HEADER_BYTES = 65536
FLOATS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
INTEGERS = {"I64": "<i8", "I32": "<i4"}


@dataclass(frozen=True)
class EmbeddingFile:
    """The checked contents of a safetensors file that a caller sent in place of an image."""

    rows: NDArray[np.float32]  # embedding rows, as they lie in the embedding pool
    expansion: Expansion
    weights_digest: str | None  # of the model that made them, where the file says
    whole_weights_digest: str | None  # likewise; files of the first release have none

    def may_come_from(self, model: pb.ModelIdentity) -> bool:
        if self.whole_weights_digest is not None:
            return self.whole_weights_digest == model.whole_weights_digest
        return self.weights_digest in (None, model.weights_digest)


def is_safetensors(data: bytes) -> bool:
    return data[8:9] == b"{" and int.from_bytes(data[:8], "little") < 2**32


def file_metadata(
    expansion: Expansion, weights_digest: str, whole_weights_digest: str
) -> dict[str, str]:
    metadata = {
        "triptych_format": CLIP_FORMAT_VERSION if expansion.modality else FORMAT_VERSION,
        "weights_digest": weights_digest,
        "whole_weights_digest": whole_weights_digest,
    }
    if expansion.modality:
        metadata["modality"] = modality_name(expansion.modality)
    if expansion.video:
        metadata["video"] = json.dumps(asdict(expansion.video), separators=(",", ":"))
    return metadata


def read_embedding_file(
    data: bytes, family: ImageExpander, modality: "pb.Modality.ValueType" = pb.MODALITY_UNSPECIFIED
) -> EmbeddingFile:
    tensors, metadata = _parse(data)
    held = metadata["modality"][:20] if _is_of_a_clip(metadata) else "image"
    wanted = modality_name(modality)
    if held != wanted:
        raise InvalidRequest(f"it holds {held} embeddings, but was sent as {wanted}")
    grid_name = "" if modality else family.grid_name
    _check_tensor_names(tensors, family, grid_name)
    row_count = next(iter(tensors["embeddings"]["shape"]), 0)
    columns = [
        _floats(name, tensors[name], (row_count, *shape))
        for name, shape in family.embedding_shapes.items()
    ]
    grid = _integers(grid_name, tensors[grid_name]) if grid_name else ()
    if not row_count:
        expansion = None
    elif modality:
        expansion = _expand_clip(family, modality, row_count, metadata)
    else:
        expansion = family.expand_embeddings(row_count, grid)
    if not expansion or expansion.rows != row_count:
        beside = f" and {grid_name} {list(grid)}" if grid_name else ""
        beside += " and such frames" if modality == pb.MODALITY_VIDEO else ""
        raise InvalidRequest(f"no {family.title} {wanted} has {row_count} rows{beside}")
    digests = metadata.get("weights_digest"), metadata.get("whole_weights_digest")
    return EmbeddingFile(np.concatenate(columns, axis=1), expansion, *digests)


def _is_of_a_clip(metadata: dict[str, str]) -> bool:
    return metadata.get("triptych_format") == CLIP_FORMAT_VERSION and "modality" in metadata


def _expand_clip(
    family: ImageExpander, modality: "pb.Modality.ValueType", rows: int, metadata: dict[str, str]
) -> Expansion | None:
    if modality == pb.MODALITY_AUDIO:
        audio = family.audio
        return audio.expand(rows) if rows <= audio.count_rows(audio.most_samples) else None
    video = _read_video(metadata.get("video", ""))
    return family.video.expand(video) if family.video.count_rows(video) == rows else None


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
    if version != FORMAT_VERSION and not _is_of_a_clip(metadata):
        raise InvalidRequest(f"its format version {version[:20]} needs a later Triptych")
    return tensors, metadata


def _check_tensor_names(tensors: dict[str, Any], family: ImageExpander, grid_name: str) -> None:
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
