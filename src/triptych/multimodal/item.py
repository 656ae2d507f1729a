"""A request's file, the items that it stands for, and the units in which those are encoded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.media.sources import Attachment
from triptych.models.encoders.encoder import Encoder, Tile
from triptych.models.encoders.pixels import Normalisation
from triptych.models.encoders.placeholders import Placeholders
from triptych.multimodal.keys import image_key
from triptych.multimodal.resolution import Resolution
from triptych.protocol.names import modality_name
from triptych.settings import DEFAULT_PDF_DPI

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    from triptych.models.weights.lora import LoraAdapter
    from triptych.multimodal.processor import MediaProcessor


@dataclass(frozen=True)
class MediaFile:
    """A file, and what a request wants of it."""

    source: Attachment | bytes  # the bytes, if they came apart for several images to share
    attachment: int  # its place among the request's files
    detail: pb.ImageDetail.ValueType
    resolution: Resolution
    pages: str = ""
    dpi: int = DEFAULT_PDF_DPI
    modality: pb.Modality.ValueType = pb.MODALITY_UNSPECIFIED
    no_store: bool = False
    most_tokens: int | None = None  # for a video that may be given fewer frames, so as to fit

    @property
    def name(self) -> str:
        is_document = (self.pages and not self.modality) or isinstance(self.source, pb.Document)
        kind = "document" if is_document else modality_name(self.modality)
        return f"{kind} {self.attachment + 1}"


@dataclass(frozen=True)
class MediaItem:
    """An image, a page, a video or audio: measured and hashed, but not yet decoded.

    In the protos each of them is an "image".
    """

    processor: MediaProcessor  # of its file, which a document's pages share
    message: pb.Image  # tells an encoder how to read the file; it has no source
    placeholders: Placeholders
    key: str  # covers all that changes the embeddings of a given model
    size: tuple[int, int] = (0, 0)  # as it is decoded
    # How many tiles or groups of frames it has, if each can be encoded and placed by itself.
    separate_tiles: int = 0
    text_layer: str = ""  # of a PDF's page, if a gateway could read it quickly
    shows_text: bool = False  # the model is given that text too, which is then whole

    @property
    def attachment(self) -> int:
        return self.processor.file.attachment

    @property
    def is_page(self) -> bool:
        return self.message.HasField("page") and not self.message.modality

    @property
    def name(self) -> str:
        if self.is_page:
            return f"document {self.attachment + 1}, page {self.message.page.number}"
        return f"{modality_name(self.message.modality)} {self.attachment + 1}"


@dataclass(frozen=True)
class Units:
    """Some of an item's units. A unit is what a tower encodes and a cache keeps: a separate tile, a
    group of frames, or else the whole item."""

    item: MediaItem
    indices: list[int]
    scope: bytes
    adapter: LoraAdapter | None = None  # if it changes the tower or the projector

    @classmethod
    def select(
        cls, item: MediaItem, tiles: Sequence[int], scope: bytes, adapter: LoraAdapter | None = None
    ) -> Units:
        """Those that `tiles` names, or all if it is empty."""
        count = item.separate_tiles
        if list(tiles) != sorted(set(tiles)) or max(tiles, default=-1) >= count:
            raise InvalidRequest(f"tiles must ascend, within its {count} separate ones")
        return cls(item, list(tiles or range(count or 1)), scope, adapter)

    @property
    def unit_rows(self) -> int:
        return self.item.placeholders.rows // (self.item.separate_tiles or 1)

    @property
    def rows(self) -> int:
        return self.unit_rows * len(self.indices)

    @property
    def encoder_digest(self) -> str:
        return self.adapter.encoder_digest if self.adapter else ""

    @property
    def key(self) -> bytes:
        return image_key(self.item.key, self.scope)


@dataclass(frozen=True)
class Pixels:
    """One preprocessed unit, and the encoder whose tower reads it."""

    encoder: Encoder
    tiles: list[Tile]  # its interleaved tiles, or else the processor's one output for it
    normalisation: Normalisation | None  # of the tiles' bytes; audio has none
    store_key: bytes | None  # where the embedding store is to keep its embeddings
    size: tuple[int, int] = (0, 0)
    tile_keys: list[bytes] = field(default_factory=list)  # of interleaved tiles

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tile in self.tiles for tensor in tile.values())


TowerInput: TypeAlias = "Pixels | Tensor | NDArray[Any]"  # the others are embeddings, from a file
