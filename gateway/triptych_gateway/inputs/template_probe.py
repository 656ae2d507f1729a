"""Finds out at start what a chat template reads, from what it writes for test messages.

Given content in another form, a template may print Python's repr or drop the text without an error.
"""

import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from triptych.errors import InvalidRequest, StartupError
from triptych_gateway.inputs.control_tokens import ESCAPED_MARKS, MARKS
from triptych_gateway.inputs.reasoning import EFFORTS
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
# A call that only carries its message's text, which lies between these two in place of a name.
CARRIED_START, CARRIED_END = secrets.token_hex(16), secrets.token_hex(16)


def carrier_call(text: str) -> dict[str, Any]:
    function = {"name": CARRIED_START + text + CARRIED_END, "arguments": {}}
    return {"id": "carrier00", "type": "function", "function": function}


def thinking_part(text: str) -> dict[str, str]:
    return {"type": "thinking", "thinking": text}


def as_parts(parts: ContentParts) -> ContentParts:
    return parts


def as_string(parts: ContentParts) -> str:
    return "\n".join(IN_STRINGS.get(part["type"]) or part["text"] for part in parts)


def _as_one_part(parts: ContentParts) -> ContentParts:
    return [text_part(as_string(parts))]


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
        # Whether it takes earlier reasoning as a part of the content, and not as a field.
        self.takes_thinking_parts = False
        # Whether a user may speak right after a tool's result.
        self.takes_user_after_result = True
        # If it would write a message's text after its calls: what it writes around a carried text.
        self.around_carried_text: list[str] = []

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
            answer = {"role": "assistant", "content": [thinking_part("THINKPROBE"), *PROBE]}
            text = self._rendered_or_none([self._question, answer, self._question])
            self.takes_thinking_parts = form is as_parts and "THINKPROBE" in (text or "")

    def effort_levels(self, source: str) -> list[str]:
        """The values of `reasoning_effort` that it tells apart. It may take others as a default."""

        def rendered(effort: str) -> str | None:
            return self._rendered_or_none(
                [self._question], reasoning_effort=effort, enable_thinking=effort != "none"
            )

        if "reasoning_effort" not in source:
            return []
        unknown = rendered("EFFORTPROBE")
        return [
            each
            for each in EFFORTS
            if (text := rendered(each))
            and (text != unknown or f"'{each}'" in source or f'"{each}"' in source)
        ]

    def _rendered_or_none(self, conversation: list[Any], **options: Any) -> str | None:
        with suppress(InvalidRequest):
            return self._render(conversation, **options)
        return None

    def _find_form(
        self, before: list[Any], message: dict[str, Any], after: list[Any]
    ) -> ContentForm | None:
        """The first form in which the template writes out all of a test message's content."""
        forms: list[ContentForm] = [as_parts, as_string, _as_one_part]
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
            answered = [self._question, call, result | {"content": form(PROBE)}]
            self.takes_user_after_result = bool(self._rendered_or_none([*answered, self._question]))
            self._probe_text_beside_calls(answered, assistant_form)

    def _probe_text_beside_calls(self, answered: list[Any], assistant_form: ContentForm) -> None:
        """A template may write that text after the results, and then end the turn."""
        question, call, result = answered
        with_text = call | {"content": assistant_form([text_part("TEXTPROBE")])}
        text = self._render([question, with_text, result])
        if 0 <= text.find("TEXTPROBE") < text.find("CALLPROBE"):
            return
        text = self._render(
            [question, call | {"tool_calls": [carrier_call(""), PROBE_CALL]}, result]
        )
        before, _, after = text.partition(CARRIED_START + CARRIED_END)
        start, end = self._markup.call_start.text, self._markup.call_end.text
        if end and start in before and end in after:
            self.around_carried_text = [
                start + before.rpartition(start)[2] + CARRIED_START,
                CARRIED_END + after.partition(end)[0] + end,
            ]
