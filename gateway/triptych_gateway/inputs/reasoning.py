"""Whether a model is to reason, how hard, and for how long."""

from typing import Any

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych_gateway.outputs.answer_parser import Section
from triptych_gateway.outputs.markup import ReasoningMarkup
from triptych_gateway.request.generation import GenerationRequest

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def check_reasoning(request: GenerationRequest) -> None:
    if request.reasoning_effort not in ("", *EFFORTS):
        raise InvalidRequest(f"reasoning_effort must be one of {', '.join(EFFORTS)}")
    if (request.thinking_token_budget or 0) < -1:
        raise InvalidRequest("thinking_token_budget must be at least 0, or -1 for no limit")


def budget_of(request: GenerationRequest) -> int | None:
    return None if request.thinking_token_budget == -1 else request.thinking_token_budget


def effort_variables(effort: str, levels: list[str]) -> dict[str, Any]:
    """What tells a template of an effort: the nearest of its `levels`, and on a tie the higher."""
    if not effort:
        return {}
    variables: dict[str, Any] = {"enable_thinking": effort != "none"}
    if near := [each for each in reversed(levels) if (each == "none") == (effort == "none")]:
        wanted = EFFORTS.index(effort)
        variables["reasoning_effort"] = min(
            near, key=lambda each: abs(EFFORTS.index(each) - wanted)
        )
    return variables


def with_budget(
    request: GenerationRequest, markup: ReasoningMarkup | None, first_section: Section
) -> pb.Sampling:
    """The request's sampling, with its budget in the terms that a worker can enforce."""
    sampling, tokens = pb.Sampling(), budget_of(request)
    sampling.CopyFrom(request.sampling)
    if tokens is None or not markup or first_section is Section.TEXT:
        return sampling
    if markup.start.token_id is not None and markup.end.token_id is not None:
        budget = sampling.reasoning_budget
        budget.tokens, budget.end_token_id = tokens, markup.end.token_id
        if first_section is Section.OPENING:
            budget.start_token_id = markup.start.token_id
            budget.tokens += markup.label_tokens
    return sampling
