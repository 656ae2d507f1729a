"""Writes an `AnswerStructure` message as rules of llguidance's Lark."""

import json
from collections.abc import Callable

from triptych import v1 as pb
from triptych.errors import InvalidRequest

ANY_TEXT = "ANY_TEXT: /(.|\\n)*/"
BLANK = "BLANK: /\\n{1,2}/"


def structure_rules(
    structure: pb.AnswerStructure, expression_for: Callable[[pb.OutputFormat], str]
) -> list[str]:
    """`expression_for` writes the format of the text, and that of each tool's arguments."""
    rules = [ANY_TEXT, BLANK]
    opening = ""
    if structure.HasField("reasoning_end"):
        rules.append(_text_up_to("thought", structure.reasoning_end))
        opening = "thought "
        if structure.HasField("reasoning_start"):
            opening = f"({_marker(structure.reasoning_start)} thought)? "

    answers = []
    if structure.HasField("text_format"):
        answers.append(expression_for(structure.text_format))
    elif not structure.requires_call:
        answers.append("ANY_TEXT")
    if structure.tools:
        rules += _call_rules(structure, expression_for)
        if structure.requires_call or structure.HasField("text_format"):
            gap = "BLANK? " if opening else ""
            answers.append(f"{gap}{_marker(structure.call_start)} calls")
        else:
            rules.append(_text_up_to("preamble", structure.call_start))
            answers.append("preamble calls")
    if not answers:
        raise InvalidRequest("the format requires a call, but has no tools")
    return [f"start: {opening}({' | '.join(answers)})", *rules]


def _call_rules(
    structure: pb.AnswerStructure, expression_for: Callable[[pb.OutputFormat], str]
) -> list[str]:
    """The rule `calls`, which follows the first call's opening marker."""
    any_object = expression_for(pb.OutputFormat(json_object=True))
    options = []
    for tool in structure.tools:
        arguments = any_object
        if tool.strict:
            try:
                arguments = expression_for(pb.OutputFormat(json_schema=tool.parameters))
            except InvalidRequest as error:
                raise InvalidRequest(f"the parameters of {tool.name[:128]}: {error}") from None
        head = f'\n{{"name": {json.dumps(tool.name)}, "arguments": '
        options.append(f"{json.dumps(head)} {arguments}")
    more = f' ("\\n" {_marker(structure.call_start)} call)*' if structure.parallel_calls else ""
    return [
        f'call: ({" | ".join(options)}) "}}\\n" {_marker(structure.call_end)}',
        f"calls: call{more}",
    ]


def _text_up_to(name: str, marker: pb.Marker) -> str:
    """A rule for any text, with the marker that ends it. No text includes a control token."""
    laziness = "" if marker.HasField("token_id") else "[lazy]"
    return f"{name}{laziness}: ANY_TEXT {_marker(marker)}"


def _marker(marker: pb.Marker) -> str:
    if marker.HasField("token_id"):
        return f"<[{marker.token_id}]>"
    return json.dumps(marker.text, ensure_ascii=False)
