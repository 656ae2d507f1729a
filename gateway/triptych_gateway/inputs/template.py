"""Applies a chat template, giving each message in a form that the template can read."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, cast

from jinja2 import TemplateSyntaxError

from triptych import v1 as pb
from triptych.errors import InvalidRequest, StartupError
from triptych.models.checkpoint import Checkpoint
from triptych.models.processor import default_chat_template
from triptych.multimodal.item import MediaItem
from triptych.settings import Limits
from triptych_gateway.inputs.control_tokens import ESCAPED_MARKS
from triptych_gateway.inputs.described_tools import describe_tools, stand_ins
from triptych_gateway.inputs.guarded_template import GuardedTemplate, read_template
from triptych_gateway.inputs.template_probe import (
    TemplateProbe,
    as_parts,
    as_string,
    carrier_call,
    thinking_part,
)
from triptych_gateway.inputs.turns import (
    ContentParts,
    Turn,
    parts_for,
    read_turns,
    shorten_call_ids,
    split_reasoning,
    text_part,
    with_one_system_turn,
    without_users_after_results,
)
from triptych_gateway.outputs.markup import ResponseMarkup


@dataclass(frozen=True)
class TemplateOptions:
    """All that a chat template is given besides the messages."""

    tools: list[dict[str, Any]] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool = True


class ChatTemplate(GuardedTemplate):
    """The model's Jinja template or `--chat-template`, with the form of content for each role."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        file: Path | None,
        limits: Limits | None = None,
        default: str | None = None,
    ) -> None:
        """`default` takes the place of the checkpoint's template, but not of the `file`."""
        processor = checkpoint.family.processor
        self._limits = limits or Limits()
        source = read_template(file) if file else default or default_chat_template(processor)
        if not isinstance(source, str):
            raise StartupError(f"{checkpoint.name} has no chat template; give --chat-template")
        self.markup = ResponseMarkup(checkpoint, source)
        reasoning = self.markup.reasoning
        self.knows_reasoning = reasoning is not None and reasoning.end.text in source
        written = stand_ins(self.markup)
        delimiters = [*written.values(), *(each.text for each in self.markup.delimiters)]
        super().__init__(checkpoint.family, source, delimiters)
        self._replace(written)
        self._probe = TemplateProbe(self._render, self.markup, str(processor.image_token or ""))
        self._forms = self._probe.forms
        self.takes_tools = "tool" in self._forms
        self.effort_levels = self._probe.effort_levels(self.source)
        self._replace(dict.fromkeys(self._probe.around_carried_text, ""))
        self._replace(ESCAPED_MARKS if self._probe.escapes_marks else {})
        self._reserved_names = {
            *inspect.signature(self._tokenizer.apply_chat_template).parameters,
            *self._tokenizer.special_tokens_map,
            *("self", "messages", "conversations"),
        }

    def token_ids(
        self,
        messages: Sequence[pb.Message],
        options: TemplateOptions | None = None,
        images: Sequence[MediaItem] = (),
    ) -> list[int]:
        """The prompt, with one placeholder for each of the `images`."""
        files = groupby(images, lambda image: image.attachment)
        file_parts = (parts_for(items) for _, items in files)
        options = options or TemplateOptions()
        if reserved := self._reserved_names & options.variables.keys():
            raise InvalidRequest(f"chat_template_kwargs cannot set {min(reserved)}")
        turns, tools = read_turns(messages, file_parts, self._limits), options.tools
        if self._probe.splits_reasoning and self.markup.reasoning:
            for turn in turns[:-1] if options.continue_final_message else turns:
                split_reasoning(turn, self.markup.reasoning)
        if "system" in self._forms and not self._probe.takes_late_system:
            turns = with_one_system_turn(turns)
        if not self.takes_tools:
            turns, tools = describe_tools(turns, tools, has_system="system" in self._forms), []
        elif not self._probe.takes_user_after_result:
            turns = without_users_after_results(turns)
        if self.markup.syntax == pb.CALL_SYNTAX_NAME_FIRST:
            shorten_call_ids(turns)
        conversation = [self._as_template_message(turn) for turn in turns]
        guard_keys = self.control_tokens.guard_keys
        variables = {
            "tools": guard_keys(tools) or None,
            "add_generation_prompt": options.add_generation_prompt,
            "continue_final_message": options.continue_final_message,
            **guard_keys(options.variables),
        }
        return self.tokenize(conversation, variables, images)

    def _as_template_message(self, turn: Turn) -> dict[str, Any]:
        if not (form := self._forms.get(turn.role)):
            raise InvalidRequest(f"the model's chat template takes no {turn.role} messages")
        # The other forms put a newline between parts, which no control token can span.
        parts = (
            self.control_tokens.join_split_tokens(turn.parts) if form is as_parts else turn.parts
        )
        content, fields = form(parts), dict(turn.fields)
        if "tool_calls" in fields and turn.parts == [text_part("")]:
            content = content[:0]  # or a template would put a line between it and the calls
        elif "tool_calls" in fields and self._probe.around_carried_text:
            content = content[:0]
            fields["tool_calls"] = [carrier_call(as_string(turn.parts)), *fields["tool_calls"]]
        if self._probe.takes_thinking_parts and (thought := fields.pop("reasoning_content", "")):
            content = [thinking_part(thought), *cast(ContentParts, content)]
        return {"role": turn.role, "content": content, **self.control_tokens.guard_keys(fields)}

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
