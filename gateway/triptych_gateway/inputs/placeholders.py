"""Puts each item's placeholders where the chat template placed it.

A processor's text for an item may begin or end with words, which the tokenizer joins to their
neighbours. So that `markup` is written before the prompt is tokenised, and the rest after.
"""

import re
import secrets
from collections.abc import Sequence

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.models.family import Family
from triptych.multimodal.item import MediaItem
from triptych.protocol.names import modality_name
from triptych.protocol.ranges import ranges_of
from triptych_gateway.inputs.control_tokens import MARKS


class PlaceholderWriter:
    """What a family's templates write for an item, and what takes the place of that."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._encoders = {modality_name(kind): each for kind, each in family.encoders.items()}
        added = family.processor.tokenizer.added_tokens_decoder.values()
        guarded = [token.content for token in added if token.special]
        guarded += family.images.markups[:1] if family.encoders else []
        # Markup that holds no special token is not guarded where a user types it. So the template
        # is made to write a secret in its place.
        self._secrets = {
            markup: secrets.token_hex(16)
            for encoder in self._encoders.values()
            for markup in encoder.markups
            if not any(token in markup for token in guarded)
        }
        groups = [
            f"(?P<{name}>{self._any_of(each.markups)})" for name, each in self._encoders.items()
        ]
        self._pattern = re.compile(f"(?<!{MARKS[0]})(?:{'|'.join(groups)})")

    def in_strings(self) -> dict[str, str]:
        """What to write for each type of content part, where a template reads only strings."""
        return {name: self.in_source(each.string_markup) for name, each in self._encoders.items()}

    def in_source(self, source: str) -> str:
        for markup, secret in self._secrets.items():
            source = source.replace(markup, secret)
        return source

    def write_markup(self, rendered: str, items: Sequence[MediaItem]) -> str:
        wanted = [modality_name(item.placeholders.modality) for item in items]
        found = [str(match.lastgroup) for match in self._pattern.finditer(rendered)]
        if found != wanted:
            raise InvalidRequest(
                f"the files are [{', '.join(wanted)}], but it places [{', '.join(found)}]"
            )
        markups = (item.placeholders.markup for item in items)
        return self._pattern.sub(lambda match: next(markups) or match[0], rendered)

    def expand(self, template_ids: list[int], items: Sequence[MediaItem]) -> pb.Prompt:
        """The prompt, from tokens that have one placeholder for each item."""
        own_ids = [self._family.encoder(item.placeholders.modality).token_id for item in items]
        placeholder_ids = {*self._family.image_token_ids, *own_ids}
        if (found := sum(map(template_ids.count, placeholder_ids))) != len(items):
            raise InvalidRequest(
                f"the model's chat template places {found} of the {len(items)} images; "
                "it may take images in user messages only"
            )
        token_ids: list[int] = []
        layouts: list[pb.ImageLayout] = []
        for token_id in template_ids:
            if token_id not in placeholder_ids:
                token_ids.append(token_id)
                continue
            item, own_id = items[len(layouts)], own_ids[len(layouts)]
            own = item.placeholders
            numbered = enumerate(own.token_ids, len(token_ids))
            spans = ranges_of(at for at, each in numbered if each == own_id)
            layouts.append(
                pb.ImageLayout(spans=spans, grid=own.grid, key=item.key, modality=own.modality)
            )
            token_ids += own.token_ids
        return pb.Prompt(token_ids=token_ids, images=layouts)

    def _any_of(self, markups: Sequence[str]) -> str:
        return "|".join(re.escape(self.in_source(markup)) for markup in markups)
