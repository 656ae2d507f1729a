"""Writes an `AnswerStructure` message as rules of llguidance's Lark."""

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.structured_output.call_grammar import call_expression
from triptych.structured_output.format_writer import ANY_TEXT, FormatWriter, marker, one_of

BLANK = "/\\n{1,2}/"
ON_OWN_LINES = (pb.CALL_SYNTAX_UNSPECIFIED, pb.CALL_SYNTAX_XML)


def structure_expression(structure: pb.AnswerStructure, writer: FormatWriter) -> str:
    opening = ""
    if structure.HasField("reasoning_end"):
        opening = _text_up_to(structure.reasoning_end, writer)
        if structure.HasField("reasoning_start"):
            opening = f"({marker(structure.reasoning_start)} {opening})?"

    answers = []
    if structure.HasField("text_format"):
        answers.append(writer.expression(structure.text_format))
    elif not structure.requires_call:
        answers.append(ANY_TEXT)
    if structure.tools:
        if structure.requires_call or structure.HasField("text_format"):
            before = f"{BLANK + '?' if opening else ''} {marker(structure.call_start)}"
        else:
            before = _text_up_to(structure.call_start, writer)
        answers.append(f"{before} {_calls(structure, writer)}")
    if not answers:
        raise InvalidRequest("the format requires a call, but has no tools")
    return f"{opening} {one_of(answers)}"


def _calls(structure: pb.AnswerStructure, writer: FormatWriter) -> str:
    """What follows the first call's opening marker."""
    options = []
    for tool in structure.tools:
        try:
            options.append(call_expression(tool, structure, writer))
        except InvalidRequest as error:
            raise InvalidRequest(f"the parameters of {tool.name[:128]}: {error}") from None
    call = writer.rule(f"{one_of(options)} {marker(structure.call_end)}")
    gap = '"\\n"' if structure.call_syntax in ON_OWN_LINES else ""
    more = f"({gap} {marker(structure.call_start)} {call})*" if structure.parallel_calls else ""
    return f"{call} {more}"


def _text_up_to(end: pb.Marker, writer: FormatWriter) -> str:
    """Any text, with the marker that ends it. No text includes a control token."""
    body = f"{ANY_TEXT} {marker(end)}"
    return body if end.HasField("token_id") else writer.shortest(body)
