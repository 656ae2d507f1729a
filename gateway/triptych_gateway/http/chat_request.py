"""Reads an OpenAI chat request. An option that we cannot honour is refused, never ignored."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from triptych import v1 as pb
from triptych.errors import InvalidRequest

ANY_VALUE = object()
Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
ROLES = {
    "system": pb.ROLE_SYSTEM,
    "developer": pb.ROLE_SYSTEM,
    "user": pb.ROLE_USER,
    "assistant": pb.ROLE_ASSISTANT,
}


class Fields(BaseModel):
    """Takes a field that it does not declare only when it is null or changes nothing."""

    model_config = ConfigDict(extra="allow")
    harmless: ClassVar[dict[str, Any]] = {}  # names, each with its harmless values

    @model_validator(mode="after")
    def _refuse_the_rest(self) -> "Fields":
        for name, value in (self.model_extra or {}).items():
            harmless = self.harmless.get(name, [])
            if not (value is None or harmless is ANY_VALUE or value in harmless):
                raise ValueError(f"`{name[:100]}` is not supported")
        return self


class ImageUrl(Fields):
    url: str
    detail: Literal["auto", "low", "high"] | None = None


class TextPart(Fields):
    type: Literal["text"]
    text: str

    def to_message(self) -> pb.Part:
        return pb.Part(text=self.text)


class ImagePart(Fields):
    type: Literal["image_url"]
    image_url: ImageUrl

    @field_validator("image_url", mode="before")
    @classmethod
    def _bare_url(cls, value: object) -> object:
        return {"url": value} if isinstance(value, str) else value

    def to_message(self) -> pb.Part:
        low = self.image_url.detail == "low"
        detail = pb.IMAGE_DETAIL_LOW if low else pb.IMAGE_DETAIL_UNSPECIFIED
        return pb.Part(image=pb.Image(url=self.image_url.url, detail=detail))


class Message(Fields):
    harmless = {"name": ANY_VALUE, "annotations": ANY_VALUE, "tool_calls": [[]]}

    role: Literal["system", "developer", "user", "assistant"]
    content: list[Annotated[TextPart | ImagePart, Field(discriminator="type")]]

    @field_validator("content", mode="before")
    @classmethod
    def _bare_text(cls, value: object) -> object:
        return [{"type": "text", "text": value}] if isinstance(value, str) else value

    def to_message(self) -> pb.Message:
        return pb.Message(role=ROLES[self.role], parts=[part.to_message() for part in self.content])


class StreamOptions(Fields):
    harmless = {"include_obfuscation": ANY_VALUE, "continuous_usage_stats": [False]}

    include_usage: bool | None = None


class ChatRequest(Fields):
    harmless = {
        **dict.fromkeys(
            [
                "metadata",
                "parallel_tool_calls",
                "prompt_cache_key",
                "safety_identifier",
                "service_tier",
                "store",
                "user",
            ],
            ANY_VALUE,
        ),
        "frequency_penalty": [0],
        "logit_bias": [{}],
        "logprobs": [False],
        "min_p": [0],
        "modalities": [["text"]],
        "n": [1],
        "presence_penalty": [0],
        "response_format": [{"type": "text"}],
        "stop": [[]],
        "stop_token_ids": [[]],
        "tool_choice": ["none", "auto"],
        "tools": [[]],
        "top_logprobs": [0],
    }

    messages: list[Message]
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_completion_tokens: Int32 | None = None
    max_tokens: Int32 | None = None
    min_tokens: Int32 | None = None
    ignore_eos: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int32 | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    repetition_penalty: float | None = None

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def to_message(self) -> pb.GenerateRequest:
        names = type(self).model_fields.keys() & pb.Sampling.DESCRIPTOR.fields_by_name.keys()
        sampling = pb.Sampling(**{name: getattr(self, name) for name in names})
        if self.max_completion_tokens is not None:
            sampling.max_tokens = self.max_completion_tokens
        messages = [message.to_message() for message in self.messages]
        return pb.GenerateRequest(messages=messages, sampling=sampling, model=self.model or "")


def read_chat_request(body: bytes) -> tuple[ChatRequest, pb.GenerateRequest]:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"the body is not JSON: {error}") from None
    try:
        chat = ChatRequest.model_validate(document)
        return chat, chat.to_message()
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        reason = first["msg"].removeprefix("Value error, ")[:300]
        raise InvalidRequest(f"{place}: {reason}" if place else reason) from None
    except UnicodeError:
        raise InvalidRequest("the text holds half of a surrogate pair") from None
