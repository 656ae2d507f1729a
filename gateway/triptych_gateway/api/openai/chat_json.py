"""The JSON of a chat completion's parts."""

from typing import Any

from triptych import v1 as pb
from triptych.protocol.names import finish_name

COMPLETION_DETAILS = "reasoning_tokens", "accepted_prediction_tokens", "rejected_prediction_tokens"


def streamed_choice(response: pb.GenerateResponse, with_logprobs: bool) -> dict[str, Any]:
    logprobs = {"content": list(map(token_logprobs, response.tokens))} if with_logprobs else None
    return {
        "index": response.choice_index,
        "logprobs": logprobs,
        "finish_reason": finish_name(response.finish_reason) if response.finish_reason else None,
        "delta": _delta(response),
        **confidence_field(response),
    }


def confidence_field(response: pb.GenerateResponse) -> dict[str, Any]:
    values = dict(sorted(response.field_confidence.items()))
    return {"field_confidence": values} if values else {}


def _delta(response: pb.GenerateResponse) -> dict[str, Any]:
    delta: dict[str, Any] = reasoning_fields(response.reasoning)
    if response.text:
        delta["content"] = response.text
    if response.tool_call_deltas:
        delta["tool_calls"] = list(map(_call_delta, response.tool_call_deltas))
    return delta


def _call_delta(piece: pb.ToolCall) -> dict[str, Any]:
    fields = tool_call(piece) if piece.name else {"function": {"arguments": piece.arguments}}
    return {"index": piece.index} | fields


def reasoning_fields(text: str) -> dict[str, str]:
    """Clients differ in which of the two names they read."""
    return {"reasoning_content": text, "reasoning": text} if text else {}


def tool_call(call: pb.ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def usage(last: pb.GenerateResponse) -> dict[str, Any]:
    prompt, completion = last.usage.prompt_tokens, last.usage.completion_tokens
    counts = {name: getattr(last.usage, name) for name in COMPLETION_DETAILS}
    details = {"completion_tokens_details": counts} if any(counts.values()) else {}
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": last.usage.cached_tokens},
        **details,
    }


def token_logprobs(token: pb.Token) -> dict[str, Any]:
    return _logprob(token.logprob) | {"top_logprobs": list(map(_logprob, token.top_logprobs))}


def _logprob(logprob: pb.Logprob) -> dict[str, Any]:
    text = logprob.utf8.decode(errors="replace")
    return {"token": text, "logprob": logprob.logprob, "bytes": list(logprob.utf8)}
