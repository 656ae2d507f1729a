"""Finds where a chat template puts each video and sound, and writes the processor's text there.

That text may begin or end with words, which the tokenizer joins to their neighbours. So, unlike an
image, a clip cannot be expanded only after the prompt has been tokenised.
"""

import re
import secrets
from collections.abc import Callable, Sequence

from triptych.media.expansion import Expansion
from triptych.models.family import Family
from triptych.protocol.names import modality_name
from triptych_gateway.inputs.control_tokens import MARKS

# The name under which a template is given the function that `ClipMarkup.placer` makes.
PLACE_CLIPS = "triptych_place_clips"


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
        alternatives = (
            f"(?P<{modality_name(modality)}>{self._any_of(family.clips(modality).markups)})"
            for modality in family.modalities
        )
        self._pattern = re.compile(f"(?<!{MARKS[0]})(?:{'|'.join(alternatives)})")

    def in_strings(self) -> dict[str, str]:
        """What to write for each type of content part, where a template reads only strings."""
        family = self._family
        return {
            modality_name(modality): self.in_source(family.clips(modality).string_markup)
            for modality in family.modalities
        }

    def in_source(self, source: str) -> str:
        for markup, secret in self._secrets.items():
            source = source.replace(markup, secret)
        return source

    def placer(self, expansions: Sequence[Expansion]) -> Callable[[str], str]:
        """A function that gives each clip in a rendered template its text, with one placeholder."""
        family = self._family
        tokenizer = family.processor.tokenizer
        texts: dict[str | None, list[str]] = {}
        for clip in expansions:
            placeholder = tokenizer.convert_ids_to_tokens(family.placeholder_id(clip.modality))
            text = clip.text_before + placeholder + clip.text_after
            texts.setdefault(modality_name(clip.modality), []).append(text)

        def replace(match: re.Match[str]) -> str:
            waiting = texts.get(match.lastgroup)
            return waiting.pop(0) if waiting else match[0]

        return lambda rendered: self._pattern.sub(replace, rendered)

    def _any_of(self, markups: Sequence[str]) -> str:
        return "|".join(re.escape(self.in_source(markup)) for markup in markups)


def placing_clips(source: str) -> str:
    """A template that writes what `source` does, passed through the function `PLACE_CLIPS`."""
    return f"{{% set rendered %}}{source}{{% endset %}}{{{{ {PLACE_CLIPS}(rendered) }}}}"
