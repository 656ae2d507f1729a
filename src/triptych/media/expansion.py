"""What an image, a video or a sound becomes in a prompt."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, ClassVar, Protocol, Self

from triptych import v1 as pb

if TYPE_CHECKING:
    from triptych.media.readers.headers import VideoHeader


# About three years, which is far inside what a video's timestamps and positions can hold.
LONGEST_SECONDS = 10**8


@dataclass(frozen=True)
class SampledVideo:
    """All that a video's prompt is made from. An embedding file keeps it as JSON."""

    frames: int  # in the whole video
    fps: float
    seconds: float
    indices: tuple[int, ...]  # of the sampled frames
    resized: tuple[int, int]  # the width and height at which the tower reads them

    @property
    def is_possible(self) -> bool:
        return (
            0 < len(self.indices) <= self.frames < 2**32
            and all(0 <= index < self.frames for index in self.indices)
            and 0 < self.seconds < LONGEST_SECONDS
            and self.frames / LONGEST_SECONDS < self.fps < LONGEST_SECONDS
            and all(0 < side < 2**31 for side in self.resized)
        )


@dataclass(frozen=True)
class Expansion:
    """The tokens that stand in the prompt for one image, and the shape that they come from."""

    token_ids: list[int]  # placeholders, and any tokens that frame them
    rows: int  # how many are placeholders, each of which takes one embedding row
    tiles: int = 1
    grid: pb.Grid = field(default_factory=pb.Grid)
    stored_grid: tuple[int, ...] = ()  # what an embedding file must keep of the image's shape
    modality: "pb.Modality.ValueType" = pb.MODALITY_UNSPECIFIED
    # What a processor writes around a clip's tokens. It is tokenised with the rest of the prompt.
    text_before: str = ""
    text_after: str = ""
    video: SampledVideo | None = None


class Tiling(Enum):
    """The way that a vision tower splits an image into tiles, which it encodes independently."""

    NONE = auto()  # it reads the image whole
    SEPARATE = auto()  # the tiles' embedding rows follow one another
    INTERLEAVED = auto()  # the tiles' embedding rows are then mixed


class VideoExpander(Protocol):
    """The part of a `VideoFamily` that this package needs."""

    @property
    def pixels_digest(self) -> str: ...

    def own_options(self, options: pb.ProcessorOptions) -> pb.ProcessorOptions: ...

    def with_options(self, options: pb.ProcessorOptions) -> Self: ...

    def count_frames(self, header: "VideoHeader") -> int: ...

    def economical_options(self) -> pb.ProcessorOptions: ...

    def sample(self, header: "VideoHeader") -> SampledVideo: ...

    def count_rows(self, video: SampledVideo) -> int: ...

    def expand(self, video: SampledVideo) -> Expansion: ...


class AudioExpander(Protocol):
    """The part of an `AudioFamily` that this package needs."""

    @property
    def sampling_rate(self) -> int: ...

    @property
    def most_samples(self) -> int: ...

    def count_rows(self, samples: int) -> int: ...

    def expand(self, rows: int) -> Expansion: ...


class ImageExpander(Protocol):
    """The part of a model's `Family` that this package needs, since it lies below `models`."""

    title: ClassVar[str]
    tiling: ClassVar[Tiling]
    grid_name: ClassVar[str]

    @property
    def embedding_shapes(self) -> dict[str, tuple[int, ...]]: ...

    @property
    def modalities(self) -> list["pb.Modality.ValueType"]: ...

    @property
    def video(self) -> VideoExpander: ...

    @property
    def audio(self) -> AudioExpander: ...

    def clips(self, modality: "pb.Modality.ValueType") -> object: ...

    def standard_options(self, options: pb.ProcessorOptions) -> pb.ProcessorOptions: ...

    def with_options(self, options: pb.ProcessorOptions) -> Self: ...

    def coarser(self, most_rows: int) -> Iterator[pb.ProcessorOptions]: ...

    def expand(self, width: int, height: int, low_detail: bool) -> Expansion: ...

    def resized_size(self, width: int, height: int, low_detail: bool) -> tuple[int, int]: ...

    def largest_size(self, max_pixels: int) -> tuple[int, int]: ...

    def expand_embeddings(self, rows: int, stored_grid: tuple[int, ...]) -> Expansion | None: ...
