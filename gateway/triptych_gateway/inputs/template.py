"""Applies a chat template, giving each role's content in a form that the template can read.

Given another form, a template may print Python's repr or drop the text without an error.
"""

import inspect
import json
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from triptych import v1 as pb
from triptych.errors import InvalidRequest, StartupError
from triptych.models.checkpoint import Checkpoint
from triptych.models.processor import default_chat_template
from triptych.settings import Limits
from triptych_gateway.inputs.control_tokens import ESCAPED_MARKS, MARKS, ControlTokens
from triptych_gateway.inputs.described_tools import describe_tools, stand_ins
from triptych_gateway.inputs.turns import ContentParts, Turn, read_turns, text_part
from triptych_gateway.outputs.markup import ResponseMarkup

# One way of handing a message's parts to a template.
ContentForm = Callable[[ContentParts], ContentParts | str]

# Stands for an image inside a string. The image's own token would be taken for typed text.
IMAGE = secrets.token_hex(16)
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


@dataclass(frozen=True)
class TemplateOptions:
    """All that a chat template is given besides the messages."""

    tools: list[dict[str, Any]] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool = True


def _as_parts(parts: ContentParts) -> ContentParts:
    return parts


def _as_string(parts: ContentParts) -> str:
    return "\n".join(part.get("text", IMAGE) for part in parts)


def _as_one_part(parts: ContentParts) -> ContentParts:
    return [text_part(_as_string(parts))]


class ChatTemplate:
    """The model's Jinja template or `--chat-template`, with the form of content for each role."""

    def __init__(
        self, checkpoint: Checkpoint, file: Path | None, limits: Limits | None = None
    ) -> None:
        processor = checkpoint.family.processor
        self.markup = ResponseMarkup(checkpoint)
        self._limits = limits or Limits()
        self._tokenizer = processor.tokenizer
        source = _read(file) if file else default_chat_template(processor)
        if not isinstance(source, str):
            raise StartupError(f"{checkpoint.name} has no chat template; give --chat-template")
        reasoning = self.markup.reasoning
        self.knows_reasoning = reasoning is not None and reasoning.end.text in source
        self._image_token = str(processor.image_token)
        written = stand_ins(self.markup)
        delimiters = [*written.values(), *(each.text for each in self.markup.delimiters)]
        self._control_tokens = ControlTokens(self._tokenizer, source, delimiters)
        written[IMAGE] = checkpoint.family.image_markup
        self._source = _with_replacements(source, written)
        self._forms = self._find_forms()
        if self._find_whether_it_escapes_marks():
            self._source = _with_replacements(source, written | ESCAPED_MARKS)
        self._splits_reasoning = self._find_whether_it_splits_reasoning()
        self._reserved_names = {
            *inspect.signature(self._tokenizer.apply_chat_template).parameters,
            *self._tokenizer.special_tokens_map,
            *("self", "messages", "conversations"),
        }

    def token_ids(
        self, messages: Sequence[pb.Message], options: TemplateOptions | None = None
    ) -> list[int]:
        options = options or TemplateOptions()
        if reserved := self._reserved_names & options.variables.keys():
            raise InvalidRequest(f"chat_template_kwargs cannot set {min(reserved)}")
        turns, tools = read_turns(messages, self._limits), options.tools
        if self._splits_reasoning:
            for turn in turns[:-1] if options.continue_final_message else turns:
                self._split_reasoning(turn)
        if not self._forms["tool"]:
            turns, tools = describe_tools(turns, tools, has_system=bool(self._forms["system"])), []
        conversation = [self._as_template_message(turn) for turn in turns]
        guard_keys = self._control_tokens.guard_keys
        try:
            token_ids = self._apply(
                conversation,
                tools=guard_keys(tools) or None,
                add_generation_prompt=options.add_generation_prompt,
                continue_final_message=options.continue_final_message,
                sanitize_control_tokens=True,  # so that a typed "<image>" stays text
                **guard_keys(options.variables),
            )
        except Exception as error:  # a template can raise whatever Python can
            raise InvalidRequest(f"the model's chat template refuses this: {error}") from None
        return list(token_ids)

    def _as_template_message(self, turn: Turn) -> dict[str, Any]:
        if not (form := self._forms[turn.role]):
            raise InvalidRequest(f"the model's chat template takes no {turn.role} messages")
        content = form(self._control_tokens.join_split_tokens(turn.parts))
        if "tool_calls" in turn.fields and turn.parts == [text_part("")]:
            content = content[:0]  # or a template would put a line between it and the calls
        return {
            "role": turn.role,
            "content": content,
            **self._control_tokens.guard_keys(turn.fields),
        }

    def _split_reasoning(self, turn: Turn) -> None:
        """Take the reasoning out of an answer that comes back as the model wrote it.

        The template would do so itself, but it cannot once its delimiters are guarded as text.
        """
        markup, text = self.markup.reasoning, turn.parts[0].get("text", "")
        is_whole = turn.role == "assistant" and "reasoning_content" not in turn.fields
        if markup and is_whole and markup.end.text in text:
            thought = text.partition(markup.end.text)[0].rpartition(markup.start.text)[2]
            turn.fields["reasoning_content"] = thought.removeprefix(markup.label).strip("\n")
            turn.parts[0] = text_part(text.rpartition(markup.end.text)[2].lstrip("\n"))

    # What the template reads is found out at start, from what it writes for test messages.

    def _find_forms(self) -> dict[str, ContentForm | None]:
        if not (form := self._find_form([], {"role": "user"}, [])):
            raise StartupError("the chat template does not write out a user's message")
        user = [{"role": "user", "content": form([text_part("Hi")])}]
        assistant_form = self._find_form(user, {"role": "assistant"}, user)
        return {
            "user": form,
            "system": self._find_form([], {"role": "system"}, user),
            "assistant": assistant_form,
            "tool": assistant_form and self._find_tool_form(user, assistant_form),
        }

    def _find_tool_form(self, user: list[Any], assistant_form: ContentForm) -> ContentForm | None:
        """The form of a tool's result, if the template writes tools and calls that we can read."""
        content = assistant_form([text_part("")])[:0]
        before = [*user, {"role": "assistant", "content": content, "tool_calls": [PROBE_CALL]}]
        result = {"role": "tool", "tool_call_id": PROBE_CALL["id"], "name": "probe"}
        form = self._find_form(before, result, []) if self.markup.has_own_calls else None
        if not form:
            return None
        with suppress(InvalidRequest):
            with_image = result | {"content": form([*PROBE, {"type": "image"}])}
            text = self._render([*before, with_image], tools=[PROBE_TOOL])
            if all(
                each in text for each in ("TOOLPROBE", "CALLPROBE", self.markup.call_start.text)
            ):
                return form if self._image_token in text else _as_one_part
        return None

    def _find_form(
        self, before: list[Any], message: dict[str, Any], after: list[Any]
    ) -> ContentForm | None:
        """The first form in which the template writes out all of a test message's content."""
        forms: list[ContentForm] = [_as_parts, _as_string, _as_one_part]
        for form in forms:
            with suppress(InvalidRequest):
                text = self._render([*before, message | {"content": form(PROBE)}, *after])
                is_repr = "'type': 'text'" in text or '"type": "text"' in text
                if not is_repr and all(part["text"] in text for part in PROBE):
                    return form
        return None

    def _find_whether_it_escapes_marks(self) -> bool:
        if not self._forms["tool"]:
            return False
        call = Turn("assistant", [text_part("")], {"tool_calls": [PROBE_CALL]})
        conversation = map(self._as_template_message, [Turn("user", PROBE), call])
        with suppress(InvalidRequest):
            text = self._render(list(conversation), tools=[PROBE_TOOL])
            return any(each in text for each in ESCAPED_MARKS)
        return True

    def _find_whether_it_splits_reasoning(self) -> bool:
        if not (markup := self.markup.reasoning):
            return False
        whole = f"{markup.start.text}{markup.label}\nHm.\n{markup.end.text}\n\nYes."
        question, answer = Turn("user", [text_part("Hi")]), Turn("assistant", [text_part(whole)])

        def rendered() -> str:
            return self._render(list(map(self._as_template_message, [question, answer, question])))

        with suppress(InvalidRequest):
            as_it_came = rendered()
            self._split_reasoning(answer)
            return as_it_came == rendered()
        return False

    def _render(self, conversation: list[Any], **options: Any) -> str:
        try:
            return str(
                self._apply(conversation, tokenize=False, add_generation_prompt=True, **options)
            )
        except TemplateSyntaxError as error:
            line = error.lineno - 1
            raise StartupError(f"the chat template is wrong at line {line}: {error}") from None
        except Exception as error:
            raise InvalidRequest(str(error)) from None

    def _apply(self, conversation: list[Any], **options: Any) -> Any:
        return self._tokenizer.apply_chat_template(
            conversation,
            chat_template=self._source,
            return_dict=False,
            **options,
        )


def _with_replacements(source: str, replacements: dict[str, str]) -> str:
    """A template that writes what `source` does, and then replaces some texts in it."""
    literal = partial(json.dumps, ensure_ascii=False)
    filters = (f"replace({literal(old)}, {literal(new)})" for old, new in replacements.items())
    # Jinja drops one newline after the opening tag, and would have dropped a final one.
    return f"{{% filter {' | '.join(filters)} %}}\n" + source.removesuffix("\n") + "{% endfilter %}"


def _read(file: Path) -> str:
    try:
        return file.expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read --chat-template: {error}") from None
