"""What an image becomes in a prompt."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import ClassVar, Protocol, Self

from triptych import v1 as pb


@dataclass(frozen=True)
class Expansion:
    """The tokens that stand in the prompt for one image, and the shape that they come from."""

    token_ids: list[int]  # placeholders, and any tokens that frame them
    rows: int  # how many are placeholders, each of which takes one embedding row
    tiles: int = 1
    grid: pb.Grid = field(default_factory=pb.Grid)
    stored_grid: tuple[int, ...] = ()  # what an embedding file must keep of the image's shape


class Tiling(Enum):
    """The way that a vision tower splits an image into tiles, which it encodes independently."""

    NONE = auto()  # it reads the image whole
    SEPARATE = auto()  # the tiles' embedding rows follow one another
    INTERLEAVED = auto()  # the tiles' embedding rows are then mixed


class ImageExpander(Protocol):
    """The part of a model's `Family` that this package needs, since it lies below `models`."""

    title: ClassVar[str]
    tiling: ClassVar[Tiling]
    grid_name: ClassVar[str]

    @property
    def embedding_shapes(self) -> dict[str, tuple[int, ...]]: ...

    def standard_options(self, options: pb.ProcessorOptions) -> pb.ProcessorOptions: ...

    def with_options(self, options: pb.ProcessorOptions) -> Self: ...

    def coarser(self, most_rows: int) -> Iterator[pb.ProcessorOptions]: ...

    def expand(self, width: int, height: int, low_detail: bool) -> Expansion: ...

    def resized_size(self, width: int, height: int, low_detail: bool) -> tuple[int, int]: ...

    def largest_size(self, max_pixels: int) -> tuple[int, int]: ...

    def expand_embeddings(self, rows: int, stored_grid: tuple[int, ...]) -> Expansion | None: ...
