"""The JSON of a chat completion's parts."""

from collections.abc import Sequence
from typing import Any

from triptych import v1 as pb
from triptych.protocol.names import finish_name


def choice(responses: Sequence[pb.GenerateResponse], with_logprobs: bool) -> dict[str, Any]:
    """What a whole choice and a streamed piece of one have in common."""
    last = responses[-1]
    tokens = (token for response in responses for token in response.tokens)
    return {
        "index": last.choice_index,
        "logprobs": {"content": list(map(_token, tokens))} if with_logprobs else None,
        "finish_reason": finish_name(last.finish_reason) if last.finish_reason else None,
    }


def usage(last: pb.GenerateResponse) -> dict[str, Any]:
    prompt, completion = last.usage.prompt_tokens, last.usage.completion_tokens
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": last.usage.cached_tokens},
    }


def timings(last: pb.GenerateResponse) -> dict[str, float]:
    return {name: getattr(last.timings, name) for name in pb.Timings.DESCRIPTOR.fields_by_name}


def _token(token: pb.Token) -> dict[str, Any]:
    return _logprob(token.logprob) | {"top_logprobs": list(map(_logprob, token.top_logprobs))}


def _logprob(logprob: pb.Logprob) -> dict[str, Any]:
    text = logprob.utf8.decode(errors="replace")
    return {"token": text, "logprob": logprob.logprob, "bytes": list(logprob.utf8)}
