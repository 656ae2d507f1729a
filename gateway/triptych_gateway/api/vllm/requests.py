"""The bodies of `/tokenize` and `/detokenize`."""

from pydantic import Field

from triptych.errors import InvalidRequest
from triptych.settings import Limits
from triptych_gateway.api.json_body import CheckedText, JsonObject
from triptych_gateway.api.openai.chat_request import read_chat_request
from triptych_gateway.api.openai.sampling_fields import TokenId
from triptych_gateway.request.generation import GenerationRequest


class TokenizeBody(JsonObject):
    """A text to tokenise. With `messages` in its place, the body is a chat request too."""

    model: str | None = None
    prompt: CheckedText | None = None
    messages: list[object] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(JsonObject):
    """Tokens to turn into text."""

    model: str | None = None
    tokens: list[TokenId] = Field(fail_fast=True)


def read_tokenize_request(
    body: bytes, limits: Limits
) -> tuple[TokenizeBody, str | GenerationRequest]:
    options = TokenizeBody.read(body, limits)
    if (options.prompt is None) == (options.messages is None):
        raise InvalidRequest("give either `prompt` or `messages`")
    if options.prompt is not None:
        return options, options.prompt
    options.messages = None  # or the images would be in memory twice
    _, generation = read_chat_request(body, limits)
    return options, generation
