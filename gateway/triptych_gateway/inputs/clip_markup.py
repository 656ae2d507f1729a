"""Finds where a chat template puts each video and sound, and writes the processor's text there.

That text may begin or end with words, which the tokenizer joins to their neighbours. So, unlike an
image, a clip cannot be expanded only after the prompt has been tokenised.
"""

import re
import secrets
from collections.abc import Sequence

from triptych.errors import InvalidRequest
from triptych.media.expansion import Expansion
from triptych.models.family import Family
from triptych.protocol.names import modality_name
from triptych_gateway.inputs.control_tokens import MARKS


class ClipMarkup:
    """What a family's templates write for a video or a sound."""

    def __init__(self, family: Family) -> None:
        self._family = family
        added = family.processor.tokenizer.added_tokens_decoder.values()
        special = [token.content for token in added if token.special]
        # Markup that holds no special token is not guarded where a user types it. So the template
        # is made to write a secret in its place.
        self._secrets = {
            markup: secrets.token_hex(16)
            for modality in family.modalities
            for markup in family.clips(modality).markups
            if not any(token in markup for token in special)
        }
        groups = [f"(?P<image>{re.escape(str(family.processor.image_token))})"] + [
            f"(?P<{modality_name(modality)}>{self._any_of(family.clips(modality).markups)})"
            for modality in family.modalities
        ]
        self._pattern = re.compile(f"(?<!{MARKS[0]})(?:{'|'.join(groups)})")

    def in_strings(self) -> dict[str, str]:
        """What to write for each type of content part, where a template reads only strings."""
        family = self._family
        return {"image": family.image_markup} | {
            modality_name(modality): self.in_source(family.clips(modality).string_markup)
            for modality in family.modalities
        }

    def in_source(self, source: str) -> str:
        for markup, secret in self._secrets.items():
            source = source.replace(markup, secret)
        return source

    def place(self, rendered: str, expansions: Sequence[Expansion]) -> str:
        """Give each clip in a rendered template its text, with one placeholder."""
        wanted = [modality_name(expansion.modality) for expansion in expansions]
        found = [str(match.lastgroup) for match in self._pattern.finditer(rendered)]
        if found != wanted:
            raise InvalidRequest(
                f"the files are [{', '.join(wanted)}], but it places [{', '.join(found)}]"
            )
        texts = map(self._text_of, expansions)
        return self._pattern.sub(lambda _: next(texts), rendered)

    def _text_of(self, expansion: Expansion) -> str:
        token_id = self._family.placeholder_id(expansion.modality)
        placeholder: str = self._family.processor.tokenizer.convert_ids_to_tokens(token_id)
        return expansion.text_before + placeholder + expansion.text_after

    def _any_of(self, markups: Sequence[str]) -> str:
        return "|".join(re.escape(self.in_source(markup)) for markup in markups)
