"""What the encoders of every modality have in common. Imports no torch: the gateway uses it too."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from triptych import v1 as pb
from triptych.models.encoders.placeholders import Placeholders

if TYPE_CHECKING:
    from torch import Tensor

# One item's `[rows, hidden]` tensors, which lie side by side in its embedding rows.
Features = tuple["Tensor", ...]
# A tower's inputs for one tile, or for an item that it reads whole.
Tile = dict[str, "Tensor"]


class Tiling(Enum):
    """The way that a tower splits an image into tiles, which it encodes independently."""

    NONE = auto()  # it reads the image whole
    SEPARATE = auto()  # the tiles' embedding rows follow one another
    INTERLEAVED = auto()  # the tiles' embedding rows are then mixed


class Encoder(ABC):
    """A family's way with one modality: its placeholders, its preprocessing and its tower.

    Here a row is always an embedding row: what the language model reads in place of a placeholder.
    """

    modality: ClassVar[pb.Modality.ValueType]
    # The `mm_processor_kwargs` that it takes.
    option_names: ClassVar[tuple[str, ...]] = ()
    tiling: ClassVar[Tiling] = Tiling.NONE
    # The tensor in an embedding file that holds `Placeholders.stored_grid`.
    grid_name: ClassVar[str] = ""
    # Whether several items' inputs can be joined end to end, into one batch.
    takes_batches: ClassVar[bool] = True
    # Whether an item's tokens see each other, in a language model that lets an image's do so.
    is_bidirectional: ClassVar[bool] = True

    def __init__(self, title: str, folder: Path, config: Any, processor: Any) -> None:
        self.title = title  # the family's
        self.config = config
        self.processor = processor
        self._folder = folder

    @property
    def is_present(self) -> bool:
        """Whether this checkpoint of the family has it."""
        return True

    @property
    @abstractmethod
    def token_id(self) -> int:
        """The placeholder that each of its embedding rows replaces."""

    @property
    @abstractmethod
    def markups(self) -> tuple[str, ...]:
        """Each text that the processor takes for an item in a rendered template, longest first."""

    @property
    def string_markup(self) -> str:
        """What to write for an item where a template reads only strings."""
        return self.markups[0]

    @property
    def chat_template(self) -> str | None:
        """The processor's template for a conversation with such an item, if it has its own."""
        return None

    def fits(self, image: pb.ImageLayout, token_ids: Sequence[int]) -> bool:
        """Whether a caller's grid agrees with its spans."""
        # transformers would take two runs that touch for one.
        starts = [span.start for span in image.spans if span.start]
        touches = any(token_ids[start - 1] == token_ids[start] for start in starts)
        return not touches and self._fits(image)

    def _fits(self, layout: pb.ImageLayout) -> bool:
        return layout.grid == pb.Grid()

    def embed(self, model: Any, inputs: Any) -> list[Features]:
        """Run the tower and projector on a batch of what `preprocess` returned.

        Its floats are on the model's device, with the pixels normalised. The rest is on the host,
        so that sizes are read without a wait for the device.
        """
        output = model.model.get_image_features(**inputs, return_dict=True)
        return [(embeddings,) for embeddings in output.pooler_output]

    def embed_tiles(self, model: Any, tiles: Tile) -> Sequence[Tensor]:
        """Encode tiles that are stacked on a new first axis, into `[rows, hidden]` for each."""
        raise NotImplementedError

    def interleave(self, model: Any, tiles: Tensor, size: tuple[int, int]) -> Tensor:
        """Arrange the tiles' `[tiles, rows, hidden]` into the whole image's embedding rows."""
        raise NotImplementedError

    def _from_text(self, text: str, **details: Any) -> Placeholders:
        """Tokenise the processor's text from its first placeholder to its last.

        Its ends stay text, since the tokenizer may join them to the words around the item.
        """
        tokenizer = self.processor.tokenizer
        placeholder = tokenizer.convert_ids_to_tokens(self.token_id)
        start, end = text.index(placeholder), text.rindex(placeholder) + len(placeholder)
        token_ids = tokenizer.encode(text[start:end], add_special_tokens=False, verbose=False)
        markup = text[:start] + placeholder + text[end:]
        rows = token_ids.count(self.token_id)
        return Placeholders(token_ids, rows, modality=self.modality, markup=markup, **details)
