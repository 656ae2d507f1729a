"""What an image, a video or audio becomes in a prompt."""

from dataclasses import dataclass, field

from triptych import v1 as pb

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
class Placeholders:
    """The tokens that stand in the prompt for one item, and the shape that they come from."""

    token_ids: list[int]  # placeholders, and any tokens that frame them
    rows: int  # how many are placeholders, each of which takes one embedding row
    tiles: int = 1
    grid: pb.Grid = field(default_factory=pb.Grid)
    stored_grid: tuple[int, ...] = ()  # what an embedding file must keep of the image's shape
    modality: "pb.Modality.ValueType" = pb.MODALITY_UNSPECIFIED
    # One placeholder in the words that a processor writes around it, if the template's will not do.
    markup: str = ""
    video: SampledVideo | None = None
