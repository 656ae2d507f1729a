"""Writes tools, calls and results into ordinary messages, for a template that takes no tools."""

import json
import secrets
from typing import Any

from triptych_gateway.inputs.turns import ContentParts, Turn, text_part
from triptych_gateway.outputs.markup import ResponseMarkup

# These stand for delimiters inside a message, where their own tokens would be taken for typed text.
CALL_START, CALL_END, RESULT_START, RESULT_END = (secrets.token_hex(16) for _ in range(4))
# It has no example of a value, since a small model would copy that into its arguments.
INSTRUCTIONS = (
    "You can call these tools:\n{tools}\n\n"
    'To call one, write a JSON object with the keys "name" and "arguments" between '
    f"{CALL_START} and {CALL_END}."
)


def stand_ins(markup: ResponseMarkup) -> dict[str, str]:
    """What to put in the place of each stand-in, once the template has run."""
    return {
        CALL_START: markup.call_start.text,
        CALL_END: markup.call_end.text,
        RESULT_START: "<tool_response>",
        RESULT_END: "</tool_response>",
    }


def describe_tools(turns: list[Turn], tools: list[dict[str, Any]], has_system: bool) -> list[Turn]:
    """The same conversation, with only the roles and the fields that every template reads."""
    plain: list[Turn] = []
    follows_result = False
    for turn in turns:
        role = "user" if turn.role == "tool" else turn.role
        if follows_result and role == "user":  # some templates insist that the roles alternate
            plain[-1].parts = _joined(plain[-1].parts, "\n", _parts_of(turn))
        else:
            reasoning = {name: text for name, text in turn.fields.items() if "reasoning" in name}
            plain.append(Turn(role, _parts_of(turn), reasoning))
        follows_result = turn.role == "tool"
    if not tools:
        return plain

    listed = "\n".join(_dump(tool["function"]) for tool in tools)
    instructions = [text_part(INSTRUCTIONS.format(tools=listed))]
    first = plain[0]
    if first.role == "system":
        first.parts = _joined(first.parts, "\n\n", instructions)
    elif has_system:
        plain.insert(0, Turn("system", instructions))
    else:
        first.parts = _joined(instructions, "\n\n", first.parts)
    return plain


def _parts_of(turn: Turn) -> ContentParts:
    if turn.role == "tool":
        opened = _joined([text_part(RESULT_START)], "\n", turn.parts)
        return _joined(opened, "\n", [text_part(RESULT_END)])
    calls = turn.fields.get("tool_calls", ())
    if not calls:
        return list(turn.parts)
    written = "\n".join(f"{CALL_START}\n{_dump(call['function'])}\n{CALL_END}" for call in calls)
    has_text = turn.parts != [text_part("")]
    return _joined(list(turn.parts), "\n" if has_text else "", [text_part(written)])


def _joined(first: ContentParts, separator: str, second: ContentParts) -> ContentParts:
    """Add `second` to `first`, in place. Texts that meet become one part."""
    before = first.pop()["text"] if "text" in first[-1] else ""
    after, rest = (second[0]["text"], second[1:]) if "text" in second[0] else ("", second)
    first += [text_part(before + separator + after), *rest]
    return first


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
