"""The JSON of a chat completion's parts."""

from typing import Any

from triptych import v1 as pb
from triptych.protocol.names import finish_name


def streamed_choice(response: pb.GenerateResponse, with_logprobs: bool) -> dict[str, Any]:
    logprobs = {"content": list(map(token_logprobs, response.tokens))} if with_logprobs else None
    return {
        "index": response.choice_index,
        "logprobs": logprobs,
        "finish_reason": finish_name(response.finish_reason) if response.finish_reason else None,
        "delta": {"content": response.text} if response.text else {},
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


def token_logprobs(token: pb.Token) -> dict[str, Any]:
    return _logprob(token.logprob) | {"top_logprobs": list(map(_logprob, token.top_logprobs))}


def _logprob(logprob: pb.Logprob) -> dict[str, Any]:
    text = logprob.utf8.decode(errors="replace")
    return {"token": text, "logprob": logprob.logprob, "bytes": list(logprob.utf8)}
