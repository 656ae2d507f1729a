"""Runs a Jinja template so that what users typed stays text, and each file gets its place."""

import json
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from triptych.errors import InvalidRequest, StartupError
from triptych.models.family import Family
from triptych.multimodal.item import MediaItem
from triptych_gateway.inputs.control_tokens import ControlTokens
from triptych_gateway.inputs.placeholders import PlaceholderWriter
from triptych_gateway.inputs.template_probe import IN_STRINGS


class GuardedTemplate:
    """A template that is given its messages as they are, whatever their roles."""

    def __init__(self, family: Family, source: str, delimiters: Iterable[str] = ()) -> None:
        """`delimiters` are further texts that only the template may write."""
        self.source = source
        self.placeholders = PlaceholderWriter(family)
        self._tokenizer = family.processor.tokenizer
        self.control_tokens = ControlTokens(self._tokenizer, source, delimiters)
        self._replacements: dict[str, str] = {}
        in_strings = self.placeholders.in_strings()
        self._replace({IN_STRINGS[kind]: text for kind, text in in_strings.items()})

    def tokenize(
        self, conversation: list[Any], variables: dict[str, Any], images: Sequence[MediaItem]
    ) -> list[int]:
        """The prompt, with one placeholder for each of the `images`."""
        try:
            if any(image.placeholders.markup for image in images):
                return self._apply_with_markup(conversation, variables, images)
            # Sanitised, so that a typed "<image>" stays text.
            return list(self._apply(conversation, sanitize_control_tokens=True, **variables))
        except Exception as error:  # a template can raise whatever Python can
            raise InvalidRequest(f"the model's chat template refuses this: {error}") from None

    def _replace(self, replacements: dict[str, str]) -> None:
        """From now on, replace these texts too in whatever the template writes."""
        self._replacements |= replacements
        literal = partial(json.dumps, ensure_ascii=False)
        pairs = self._replacements.items() or [("", "")]
        filters = " | ".join(f"replace({literal(old)}, {literal(new)})" for old, new in pairs)
        # Jinja drops one newline after the opening tag, and would have dropped a final one.
        body = self.placeholders.in_source(self.source).removesuffix("\n")
        self._source = f"{{% filter {filters} %}}\n{body}{{% endfilter %}}"

    def _apply_with_markup(
        self, conversation: list[Any], variables: dict[str, Any], images: Sequence[MediaItem]
    ) -> list[int]:
        """Guard, render and tokenise apart, as a processor does, so as to write the markup in."""
        [guarded], _, _, variables = self._tokenizer._mark_chat_inputs(
            self._source, [conversation], None, None, variables, tokenize=True, assistant_mask=False
        )
        rendered = self._apply(guarded, tokenize=False, sanitize_control_tokens=False, **variables)
        text = self.placeholders.write_markup(rendered, images)
        encoded = self._tokenizer(text, add_special_tokens=False, sanitize_control_tokens=True)
        return list(encoded["input_ids"])

    def _apply(self, conversation: list[Any], **options: Any) -> Any:
        return self._tokenizer.apply_chat_template(
            conversation, chat_template=self._source, return_dict=False, **options
        )


def read_template(file: Path) -> str:
    try:
        return file.expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read --chat-template: {error}") from None
