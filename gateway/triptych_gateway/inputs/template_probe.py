"""Finds out at start what a chat template reads, from what it writes for test messages.

Given content in another form, a template may print Python's repr or drop the text without an error.
"""

import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from triptych.errors import InvalidRequest, StartupError
from triptych_gateway.inputs.control_tokens import ESCAPED_MARKS, MARKS
from triptych_gateway.inputs.turns import ContentParts, Turn, split_reasoning, text_part
from triptych_gateway.outputs.markup import ResponseMarkup

# One way of handing a message's parts to a template.
ContentForm = Callable[[ContentParts], ContentParts | str]

# Stand for files inside a string, by type of part. Their own tokens would be taken for typed text.
IN_STRINGS = {kind: secrets.token_hex(16) for kind in ("image", "video", "audio")}
PROBE = [text_part("FIRSTPROBE"), text_part("SECONDPROBE")]
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "TOOLPROBE",
        "parameters": {"type": "object", "properties": {"x": {"type": "string", "enum": [MARKS]}}},
    },
}
PROBE_CALL = {
    "id": "probe0000",
    "type": "function",
    "function": {"name": "probe", "arguments": {"x": "CALLPROBE", "y": [MARKS], "z": {"x": MARKS}}},
}


def as_parts(parts: ContentParts) -> ContentParts:
    return parts


def _as_string(parts: ContentParts) -> str:
    return "\n".join(IN_STRINGS.get(part["type"]) or part["text"] for part in parts)


def _as_one_part(parts: ContentParts) -> ContentParts:
    return [text_part(_as_string(parts))]


class TemplateProbe:
    """What one template does with each role, with tools and with earlier reasoning."""

    def __init__(
        self, render: Callable[..., str], markup: ResponseMarkup, image_token: str
    ) -> None:
        """`render` takes a conversation and any `tools`, and raises `InvalidRequest`."""
        self._render = render
        self._markup = markup
        self._image_token = image_token
        # The form of each role's content. A role that is missing cannot be written.
        self.forms: dict[str, ContentForm] = {}
        # Whether it writes a system message that is not the first. Some drop it without a word.
        self.takes_late_system = False
        # Whether it takes the reasoning out of an earlier answer's text by itself.
        self.splits_reasoning = False
        # Whether it escapes the marks around guarded text, which would leave that unguarded.
        self.escapes_marks = False

        if not (form := self._find_form([], {"role": "user"}, [])):
            raise StartupError("the chat template does not write out a user's message")
        self.forms["user"] = form
        self._question = {"role": "user", "content": form([text_part("Hi")])}
        if form := self._find_form([], {"role": "system"}, [self._question]):
            self.forms["system"] = form
            late_form = self._find_form([self._question], {"role": "system"}, [self._question])
            self.takes_late_system = late_form is form
        if form := self._find_form([self._question], {"role": "assistant"}, [self._question]):
            self.forms["assistant"] = form
            with suppress(InvalidRequest):
                self._probe_reasoning(form)
            with suppress(InvalidRequest):
                self._probe_tools(form)

    def _find_form(
        self, before: list[Any], message: dict[str, Any], after: list[Any]
    ) -> ContentForm | None:
        """The first form in which the template writes out all of a test message's content."""
        forms: list[ContentForm] = [as_parts, _as_string, _as_one_part]
        for form in forms:
            with suppress(InvalidRequest):
                text = self._render([*before, message | {"content": form(PROBE)}, *after])
                is_repr = "'type': 'text'" in text or '"type": "text"' in text
                if not is_repr and all(part["text"] in text for part in PROBE):
                    return form
        return None

    def _probe_reasoning(self, form: ContentForm) -> None:
        if not (markup := self._markup.reasoning):
            return
        whole = f"{markup.start.text}{markup.label}\nHm.\n{markup.end.text}\n\nYes."
        answer = Turn("assistant", [text_part(whole)])

        def rendered() -> str:
            message = {"role": answer.role, "content": form(answer.parts), **answer.fields}
            return self._render([self._question, message, self._question])

        as_it_came = rendered()
        split_reasoning(answer, markup)
        self.splits_reasoning = as_it_came == rendered()

    def _probe_tools(self, assistant_form: ContentForm) -> None:
        """Give the tool role a form only if the template writes tools, and calls that we read."""
        no_text = assistant_form([text_part("")])[:0]
        call = {"role": "assistant", "content": no_text, "tool_calls": [PROBE_CALL]}
        result = {"role": "tool", "tool_call_id": PROBE_CALL["id"], "name": "probe"}
        form = self._find_form([self._question, call], result, [])
        if not (form and self._markup.has_own_calls):
            return
        with_image = result | {"content": form([*PROBE, {"type": "image"}])}
        text = self._render([self._question, call, with_image], tools=[PROBE_TOOL])
        if all(each in text for each in ("TOOLPROBE", "CALLPROBE", self._markup.call_start.text)):
            self.forms["tool"] = form if self._image_token in text else _as_one_part
            self.escapes_marks = any(each in text for each in ESCAPED_MARKS)
