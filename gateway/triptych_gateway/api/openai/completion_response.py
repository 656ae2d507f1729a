"""Sends answers as an OpenAI text completion, whole or as server-sent events."""

import asyncio
import json
import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from typing import Any

from starlette.types import ASGIApp

from triptych import v1 as pb
from triptych.protocol.names import finish_name
from triptych_gateway.api.answer_response import AnswerResponse
from triptych_gateway.api.openai import chat_json
from triptych_gateway.api.openai.completion_request import CompletionRequest
from triptych_gateway.api.openai.errors import error_event, error_response
from triptych_gateway.api.stoppable import whole_json
from triptych_gateway.request.stats import total_usage

Json = dict[str, Any]
BytesOf = Callable[[int], bytes]  # of a token id


class CompletionResponse(AnswerResponse):
    """The HTTP response to a completion request, whose every prompt has `n` choices."""

    last_event = "data: [DONE]\n\n"

    def __init__(
        self,
        request: CompletionRequest,
        model: str,
        answer: AsyncGenerator[pb.GenerateResponse],
        bytes_of: BytesOf,
    ) -> None:
        super().__init__(answer, bool(request.stream), error_response)
        self._request = request
        self._bytes_of = bytes_of
        self._heading: Json = {
            "id": f"cmpl-{self._answer_id}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._begun: set[int] = set()
        self._offsets: Counter[int] = Counter()  # by choice, of its next token's text
        self._usages: list[pb.Usage] = []  # of the prompts that have ended

    async def _gather(self, first: pb.GenerateResponse) -> ASGIApp:
        by_choice = defaultdict(list, {first.choice_index: [first]})
        async for response in self._answer:
            by_choice[response.choice_index].append(response)
        wholes = (self._choice(responses) for _, responses in sorted(by_choice.items()))
        choices = await asyncio.to_thread(list, wholes)
        self._heading["system_fingerprint"] = first.system_fingerprint
        return await whole_json(self._heading | {"choices": choices, "usage": self._usage()})

    def _opening_events(self, first: pb.GenerateResponse) -> str:
        self._heading["system_fingerprint"] = first.system_fingerprint
        return ""

    def _answer_events(self, response: pb.GenerateResponse) -> str:
        chunks: list[Json] = [{"choices": [self._choice([response])]}]
        options = self._request.stream_options
        if options and options.include_usage and len(self._usages) == len(self._request.prompt):
            chunks.append({"choices": [], "usage": self._usage()})
        return "".join(f"data: {json.dumps(self._heading | each)}\n\n" for each in chunks)

    def _error_events(self, error: Exception) -> str:
        return error_event(error)

    def _usage(self) -> Json:
        usage = total_usage(self._usages)
        if self._request.only_echoes:
            usage.completion_tokens = 0
        return chat_json.usage(pb.GenerateResponse(usage=usage))

    def _choice(self, responses: list[pb.GenerateResponse]) -> Json:
        """The next messages of one answer, as one piece."""
        request, first, last = self._request, responses[0], responses[-1]
        self._usages += [each.usage for each in responses if each.HasField("usage")]
        index, reason = first.choice_index, last.finish_reason and finish_name(last.finish_reason)
        text = "".join(each.text for each in responses)
        tokens = [token for each in responses for token in each.tokens]
        if request.only_echoes:
            text, tokens, reason = "", [], reason and "length"
        if request.echo and index not in self._begun:
            prompt = self._prompt_text(index)
            text, tokens = prompt + text, [*first.prompt_tokens, *tokens]
            # What the tokenizer has put before a prompt, such as a BOS, is not in its text.
            spelt = self._spell(each.id for each in first.prompt_tokens)
            self._offsets[index] = -max(0, spelt.find(prompt))
        self._begun.add(index)
        logprobs = None if request.logprobs is None else self._logprobs(index, tokens)
        choice = {
            "index": index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": reason or None,
        }
        if first.prompt_tokens and (most := request.prompt_logprobs) is not None:
            choice["prompt_logprobs"] = [
                None,
                *(_by_id(each, most) for each in first.prompt_tokens[1:]),
            ]
        return choice

    def _prompt_text(self, choice_index: int) -> str:
        prompt = self._request.prompt[choice_index // (self._request.n or 1)]
        return prompt if isinstance(prompt, str) else self._spell(prompt)

    def _spell(self, token_ids: Iterable[int]) -> str:
        return b"".join(map(self._bytes_of, token_ids)).decode(errors="replace")

    def _logprobs(self, index: int, tokens: Sequence[pb.Token]) -> Json:
        contents, offsets = [self._bytes_of(each.id) for each in tokens], []
        for content in contents:
            offsets.append(max(0, self._offsets[index]))
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in content)  # characters begun
        most = self._request.logprobs or 0
        return {
            "tokens": list(map(_spelling, contents)),
            "token_logprobs": [
                each.logprob.logprob if each.HasField("logprob") else None for each in tokens
            ],
            "top_logprobs": [
                _by_text(each, most) if each.HasField("logprob") else None for each in tokens
            ],
            "text_offset": offsets,
        }


def _by_text(token: pb.Token, most: int) -> dict[str, float]:
    """Of two tokens that are spelt alike, the likelier is kept."""
    entries = sorted([token.logprob, *token.top_logprobs[:most]], key=lambda each: each.logprob)
    return dict(reversed({_spelling(each.utf8): each.logprob for each in entries}.items()))


def _by_id(token: pb.Token, most: int) -> dict[int, Json]:
    """vLLM's form. A token that is not among the likeliest has no rank."""
    ranked = [(None, token.logprob), *enumerate(token.top_logprobs[:most], 1)]
    return {
        each.id: {"logprob": each.logprob, "rank": rank, "decoded_token": _spelling(each.utf8)}
        for rank, each in ranked
    }


def _spelling(content: bytes) -> str:
    """As OpenAI writes it, so that parts of different characters stay apart."""
    try:
        return content.decode()
    except UnicodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)
