"""Applies a chat template, giving each role's content in a form that the template can read.

Given another form, a template may print Python's repr or drop the text without an error.
"""

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from triptych import v1 as pb
from triptych.errors import InvalidRequest, StartupError
from triptych.models.checkpoint import Checkpoint
from triptych.models.processor import default_chat_template

ContentParts = list[dict[str, str]]
# One way of handing a message's parts to a template.
ContentForm = Callable[[ContentParts], ContentParts | str]

ROLES = {
    pb.ROLE_SYSTEM: "system",
    pb.ROLE_DEVELOPER: "system",
    pb.ROLE_USER: "user",
    pb.ROLE_ASSISTANT: "assistant",
}
# Stands for an image inside a string. The image's own token would be taken for typed text.
IMAGE = secrets.token_hex(16)
PROBE = [{"type": "text", "text": "FIRSTPROBE"}, {"type": "text", "text": "SECONDPROBE"}]


def _as_parts(parts: ContentParts) -> ContentParts:
    return parts


def _as_string(parts: ContentParts) -> str:
    return "\n".join(part.get("text", IMAGE) for part in parts)


def _as_one_part(parts: ContentParts) -> ContentParts:
    return [{"type": "text", "text": _as_string(parts)}]


class ChatTemplate:
    """The model's Jinja template or `--chat-template`, with the form of content for each role."""

    def __init__(self, checkpoint: Checkpoint, file: Path | None) -> None:
        processor = checkpoint.family.processor
        self._tokenizer = processor.tokenizer
        source = _read(file) if file else default_chat_template(processor)
        if not isinstance(source, str):
            raise StartupError(f"{checkpoint.name} has no chat template; give --chat-template")
        # Jinja drops one newline after the opening tag, and would have dropped a final one.
        opening = f"{{% filter replace({IMAGE!r}, {checkpoint.family.image_markup!r}) %}}\n"
        self._source = opening + source.removesuffix("\n") + "{% endfilter %}"
        self._forms = self._find_forms()

    def token_ids(self, messages: Sequence[pb.Message]) -> list[int]:
        conversation = [self._turn(index, message) for index, message in enumerate(messages)]
        try:
            # With this flag a typed "<image>" stays text.
            return list(self._apply(conversation, sanitize_control_tokens=True))
        except Exception as error:  # a template can raise whatever Python can
            raise InvalidRequest(f"the model's chat template refuses this: {error}") from None

    def _turn(self, index: int, message: pb.Message) -> dict[str, Any]:
        if not (role := ROLES.get(message.role)):
            raise InvalidRequest(f"message {index + 1} has no known role")
        if not (form := self._forms[role]):
            raise InvalidRequest(f"the model's chat template takes no {role} messages")
        if not message.parts and role == "assistant":
            return {"role": role, "content": form([{"type": "text", "text": ""}])}
        if not message.parts or not all(part.WhichOneof("content") for part in message.parts):
            raise InvalidRequest(f"message {index + 1} needs parts, each with text or an image")
        parts = [
            {"type": "image"} if part.HasField("image") else {"type": "text", "text": part.text}
            for part in message.parts
        ]
        return {"role": role, "content": form(parts)}

    def _find_forms(self) -> dict[str, ContentForm | None]:
        if not (form := self._find_form([], "user", [])):
            raise StartupError("the chat template does not write out a user's message")
        user = [{"role": "user", "content": form([{"type": "text", "text": "Hi"}])}]
        return {
            "user": form,
            "system": self._find_form([], "system", user),
            "assistant": self._find_form(user, "assistant", user),
        }

    def _find_form(self, before: list[Any], role: str, after: list[Any]) -> ContentForm | None:
        """The first form in which the template writes out all of a test message in this role."""
        forms: list[ContentForm] = [_as_parts, _as_string, _as_one_part]
        for form in forms:
            with suppress(InvalidRequest):
                text = self._render([*before, {"role": role, "content": form(PROBE)}, *after])
                is_repr = "'type': 'text'" in text or '"type": "text"' in text
                if not is_repr and all(part["text"] in text for part in PROBE):
                    return form
        return None

    def _render(self, conversation: list[Any]) -> str:
        try:
            return str(self._apply(conversation, tokenize=False))
        except TemplateSyntaxError as error:
            line = error.lineno - 1
            raise StartupError(f"the chat template is wrong at line {line}: {error}") from None
        except Exception as error:
            raise InvalidRequest(str(error)) from None

    def _apply(self, conversation: list[Any], **options: bool) -> Any:
        return self._tokenizer.apply_chat_template(
            conversation,
            chat_template=self._source,
            add_generation_prompt=True,
            return_dict=False,
            **options,
        )


def _read(file: Path) -> str:
    try:
        return file.expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read --chat-template: {error}") from None
