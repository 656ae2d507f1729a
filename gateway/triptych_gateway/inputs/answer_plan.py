"""Works out the shape of a request's answers: what to enforce, and what to parse them for."""

from triptych import v1 as pb
from triptych_gateway.inputs.reasoning import budget_of
from triptych_gateway.inputs.template import ChatTemplate
from triptych_gateway.inputs.tools import Toolbox
from triptych_gateway.outputs.answer_parser import ParsingPlan, Section
from triptych_gateway.request.generation import GenerationRequest


def plan_answers(
    request: GenerationRequest, toolbox: Toolbox, template: ChatTemplate, first_section: Section
) -> tuple[pb.Sampling, ParsingPlan]:
    """Returns the request's sampling with the format for the workers, and how to read an answer."""
    markup = template.markup
    has_format = request.sampling.HasField("format")
    structure = pb.AnswerStructure()
    if has_format and not toolbox.requires_call:
        structure.text_format.CopyFrom(request.sampling.format)

    strict_schemas = None
    if toolbox.constrains_calls or (toolbox.tools and has_format):
        structure.tools.extend(toolbox.for_grammar())
        structure.call_start.CopyFrom(markup.call_start.to_message())
        structure.call_end.CopyFrom(markup.call_end.to_message())
        if template.takes_tools:  # or the model has been told to write JSON
            structure.call_syntax = markup.syntax
            structure.inner_marker.CopyFrom(markup.inner.to_message())
        structure.requires_call = toolbox.requires_call
        # A model that has not learnt to call tools has not learnt when to stop either.
        may_repeat = markup.has_own_calls and not toolbox.forced_name
        structure.parallel_calls = request.parallel_tool_calls and may_repeat
        strict_schemas = {tool.name: tool.parameters for tool in structure.tools if tool.strict}

    is_enforced = has_format or bool(structure.tools)
    if is_enforced and first_section is not Section.TEXT and markup.reasoning:
        structure.reasoning_end.CopyFrom(markup.reasoning.end.to_message())
        if first_section is Section.OPENING:
            structure.reasoning_start.CopyFrom(markup.reasoning.start.to_message())

    sampling = pb.Sampling()
    sampling.CopyFrom(request.sampling)
    if structure.tools or structure.HasField("reasoning_end"):
        sampling.format.structure.CopyFrom(structure)
    plan = ParsingPlan(
        markup,
        first_section,
        tool_schemas={tool.message.name: tool.schema for tool in toolbox.tools},
        parallel_calls=request.parallel_tool_calls,
        has_text_format=has_format,
        strict_schemas=strict_schemas,
        may_retract_calls=request.may_retract_calls,
        unenforced_budget=None if sampling.HasField("reasoning_budget") else budget_of(request),
    )
    return sampling, plan
