"""What an image becomes in a prompt."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import ClassVar, Protocol

from triptych import v1 as pb


@dataclass(frozen=True)
class Expansion:
    """What stands in the prompt for one image."""

    token_ids: list[int]  # placeholders, and any tokens that frame them
    rows: int  # how many are placeholders
    tiles: int = 1
    grid: pb.Grid = field(default_factory=pb.Grid)
    stored_grid: tuple[int, ...] = ()  # what an embedding file must keep of the image's shape


class Tiling(Enum):
    """Whether the vision tower reads an image as tiles that know nothing of each other."""

    NONE = auto()
    SEPARATE = auto()  # it does, and their rows follow one another
    INTERLEAVED = auto()  # it does, and their rows are then mixed


class ImageExpander(Protocol):
    """The part of a model's `Family` that this package needs, since it lies below `models`."""

    title: ClassVar[str]
    tiling: ClassVar[Tiling]
    grid_name: ClassVar[str]

    @property
    def embedding_shapes(self) -> dict[str, tuple[int, ...]]: ...

    def expand(self, width: int, height: int, low_detail: bool) -> Expansion: ...

    def expand_embeddings(self, rows: int, stored_grid: tuple[int, ...]) -> Expansion | None: ...
