"""Turns a conversation's messages into the data that chat templates read."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.multimodal.item import MediaItem
from triptych.protocol.names import modality_name
from triptych.settings import Limits
from triptych_gateway.inputs.tools import check_tool_name, load_object
from triptych_gateway.outputs.markup import ReasoningMarkup

ContentParts = list[dict[str, str]]

ROLES = {
    pb.ROLE_SYSTEM: "system",
    pb.ROLE_DEVELOPER: "system",
    pb.ROLE_USER: "user",
    pb.ROLE_ASSISTANT: "assistant",
    pb.ROLE_TOOL: "tool",
}


@dataclass
class Turn:
    """One checked message."""

    role: str
    parts: ContentParts
    fields: dict[str, Any] = field(default_factory=dict)  # all else that a template may read


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def parts_for(items: Iterable[MediaItem]) -> ContentParts:
    """What one file stands for, such as an image for each of its pages."""
    parts = []
    for item in items:
        parts.append({"type": modality_name(item.placeholders.modality)})
        if item.shows_text and item.text_layer.strip():
            number = item.message.page.number
            parts.append(text_part(f"The text of page {number}:\n{item.text_layer}\n\n"))
    return parts


def read_turns(
    messages: Sequence[pb.Message], files: Iterator[ContentParts], limits: Limits
) -> list[Turn]:
    """`files` gives `parts_for` each file in turn."""
    turns = []
    names_by_call: dict[str, str] = {}  # of the calls that may be answered next
    for number, message in enumerate(messages, start=1):
        turn = _read_turn(number, message, files, limits)
        if turn.role != "tool":
            names_by_call = {call.id: call.name for call in message.tool_calls}
        elif message.tool_call_id in names_by_call:
            name = names_by_call[message.tool_call_id]
            turn.fields = {"tool_call_id": message.tool_call_id, "name": name}
        else:
            # Some templates would drop it without a word.
            raise InvalidRequest(
                f"message {number} is a tool's result, but its tool_call_id is not among the "
                "tool_calls of the assistant's message before it"
            )
        turns.append(turn)
    return turns


def with_one_system_turn(turns: list[Turn]) -> list[Turn]:
    """Join the system messages that open a conversation, and give any later one to the user."""
    opening = list(takewhile(lambda turn: turn.role == "system", turns))
    parts = [part for turn in opening for part in (text_part("\n\n"), *turn.parts)][1:]
    rest = [
        Turn("user", turn.parts) if turn.role == "system" else turn
        for turn in turns[len(opening) :]
    ]
    return [Turn("system", parts), *rest] if opening else rest


def without_users_after_results(turns: list[Turn]) -> list[Turn]:
    """Add what a user says right after a tool's result to that result."""
    kept: list[Turn] = []
    for turn in turns:
        if turn.role == "user" and kept and kept[-1].role == "tool":
            kept[-1].parts += turn.parts
        else:
            kept.append(turn)
    return kept


def shorten_call_ids(turns: list[Turn]) -> None:
    """For templates that refuse any id but one of nine letters and digits."""
    for turn in turns:
        places = [(call, "id") for call in turn.fields.get("tool_calls", ())]
        for holder, key in [(turn.fields, "tool_call_id")] if turn.role == "tool" else places:
            if not (len(holder[key]) == 9 and holder[key].isalnum()):
                holder[key] = hashlib.sha256(holder[key].encode()).hexdigest()[:9]


def split_reasoning(turn: Turn, markup: ReasoningMarkup) -> None:
    """Take the reasoning out of an answer that comes back as the model wrote it.

    A template that would do so itself cannot, once the delimiters are guarded as text.
    """
    text = turn.parts[0].get("text", "")
    is_whole = turn.role == "assistant" and "reasoning_content" not in turn.fields
    if is_whole and markup.end.text in text:
        thought = text.partition(markup.end.text)[0].rpartition(markup.start.text)[2]
        turn.fields["reasoning_content"] = thought.removeprefix(markup.label).strip("\n")
        turn.parts[0] = text_part(text.rpartition(markup.end.text)[2].lstrip("\n"))


def _read_turn(
    number: int, message: pb.Message, files: Iterator[ContentParts], limits: Limits
) -> Turn:
    if not (role := ROLES.get(message.role)):
        raise InvalidRequest(f"message {number} has no known role")
    may_be_empty = role in ("assistant", "tool")
    if not (message.parts or may_be_empty) or not all(
        part.WhichOneof("content") for part in message.parts
    ):
        raise InvalidRequest(
            f"message {number} needs parts, each with text, an image, a document, video or audio"
        )
    if (message.tool_calls or message.reasoning) and role != "assistant":
        raise InvalidRequest(f"message {number} has tool calls or reasoning, but is no assistant's")
    if message.tool_call_id and role != "tool":
        raise InvalidRequest(f"message {number} has a tool_call_id, but is no tool's")
    parts: ContentParts = []
    for part in message.parts:
        if part.HasField("text"):
            parts.append(text_part(part.text))
        else:
            kind = str(part.WhichOneof("content")).replace("document", "image")
            parts += next(files, [{"type": kind}])
    turn = Turn(role, parts or [text_part("")])
    if message.reasoning:
        turn.fields["reasoning_content"] = message.reasoning
    if message.tool_calls:
        turn.fields["tool_calls"] = [_read_call(call, limits) for call in message.tool_calls]
    return turn


def _read_call(call: pb.ToolCall, limits: Limits) -> dict[str, Any]:
    check_tool_name(call.name)
    arguments = load_object(call.arguments, f"the arguments of a call to {call.name}", limits)
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }
