"""What videos and sounds have in common: a text that the processor writes in their place."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

from triptych import v1 as pb
from triptych.media.expansion import Expansion

if TYPE_CHECKING:
    from triptych.models.family import Family


class ClipFamily(ABC):
    """The part of a `Family` that is about one kind of clip, video or audio."""

    modality: ClassVar[pb.Modality.ValueType]

    def __init__(self, family: Family) -> None:
        self._family = family

    @property
    @abstractmethod
    def token_id(self) -> int:
        """The placeholder that each of its embedding rows replaces."""

    @property
    @abstractmethod
    def markups(self) -> tuple[str, ...]:
        """Each text that the processor takes for a clip in a rendered template, longest first."""

    @property
    def string_markup(self) -> str:
        """What to write for a clip where a template reads only strings."""
        return self.markups[0]

    @abstractmethod
    def fits(self, layout: pb.ImageLayout) -> bool:
        """Whether a caller's grid agrees with its spans."""

    def _expansion_of(self, text: str, **details: Any) -> Expansion:
        """Tokenise the processor's text from its first placeholder to its last.

        Its ends stay text, since the tokenizer may join them to the words around the clip.
        """
        tokenizer = self._family.processor.tokenizer
        placeholder = tokenizer.convert_ids_to_tokens(self.token_id)
        start, end = text.index(placeholder), text.rindex(placeholder) + len(placeholder)
        token_ids = tokenizer.encode(text[start:end], add_special_tokens=False, verbose=False)
        return Expansion(
            token_ids,
            rows=token_ids.count(self.token_id),
            modality=self.modality,
            text_before=text[:start],
            text_after=text[end:],
            **details,
        )
