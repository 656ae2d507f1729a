"""Reads the bodies of `/v1/embeddings`, `/score` and `/rerank` into their gRPC messages."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.protocol.processor_options import read_processor_options
from triptych_gateway.api.json_body import JsonObject, text_as_list
from triptych_gateway.api.openai.messages import ChatMessage, ContentPart
from triptych_gateway.api.openai.sampling_fields import Int32

TOKEN_IDS = (
    "token ids are not taken, since nothing says which tokenizer made them; send text. In "
    "LangChain, set check_embedding_ctx_length=False"
)


class Content(JsonObject):
    """One input. It may also be given as a text, or as a single content part."""

    content: Annotated[list[ContentPart], Field(fail_fast=True), text_as_list("text")]

    @model_validator(mode="before")
    @classmethod
    def _from_shorthand(cls, given: Any) -> Any:
        match given:
            case int() | [int(), *_]:
                raise InvalidRequest(TOKEN_IDS)
            case str() | list():
                return {"content": given}
            case {"type": _}:
                return {"content": [given]}
            case {"text": str(text), **others} if not others:  # as Cohere's documents may be
                return {"content": text}
        return given

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> Any:
        return {"anyOf": [{"type": "string"}, {"type": "object"}, {"type": "array"}]}

    def write_to(self, target: pb.Input) -> None:
        message = target.messages.add(role=pb.ROLE_USER)
        for part in self.content:
            part.write_to(message.parts.add())


class OneOrSeveral(BeforeValidator):
    """Lets one input stand for a list that holds it."""

    def __init__(self) -> None:
        super().__init__(lambda given: given if isinstance(given, list) else [given])

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        return {"anyOf": [{"type": "string"}, {"type": "object"}, handler(schema)]}


Contents = Annotated[list[Content], Field(fail_fast=True), OneOrSeveral()]


class PoolingBody(JsonObject):
    """The fields of the `PoolingOptions` message."""

    unsupported = {  # noqa: RUF012 (a class variable of the base)
        "chat_template": [],
        "chat_template_kwargs": [{}],
        "embed_dtype": ["float32"],
        "endianness": ["native", "little"],
        "max_chunks_per_doc": [],
        "max_tokens_per_doc": [],
        "max_tokens_per_query": [],
        "normalize": [],
        "rank_fields": [[], ["text"]],
        "truncate_prompt_tokens": [],
        "use_activation": [True],
    }
    wrappers = ("extra_body",)
    easily_mistyped = ("dimensions", "instruction", "input_type", "mm_processor_kwargs")

    model: str | None = None
    cache_salt: str | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    instruction: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None

    def options(self) -> pb.PoolingOptions:
        fields = {name: getattr(self, name) for name in PoolingBody.model_fields}
        fields["mm_processor_kwargs"] = read_processor_options(self.mm_processor_kwargs)
        return pb.PoolingOptions(**fields)

    def score_request(self, queries: list[Content], documents: list[Content]) -> pb.ScoreRequest:
        request = pb.ScoreRequest(options=self.options())
        for contents, inputs in [(queries, request.queries), (documents, request.documents)]:
            for each in contents:
                each.write_to(inputs.add())
        return request


class EmbeddingsBody(PoolingBody):
    """Inputs to embed, or one conversation."""

    input: Contents | None = None
    messages: list[ChatMessage] | None = Field(None, fail_fast=True)
    input_type: str | None = None
    dimensions: Int32 | None = None
    encoding_format: Literal["float", "base64"] | None = None

    def to_request(self) -> pb.EmbeddingsRequest:
        if (self.input is None) == (self.messages is None):
            raise InvalidRequest("give either `input` or `messages`")
        request = pb.EmbeddingsRequest(
            options=self.options(), input_type=self.input_type or "", dimensions=self.dimensions
        )
        if self.messages is not None:
            request.inputs.add(messages=[each.to_message() for each in self.messages])
        for each in self.input or ():
            each.write_to(request.inputs.add())
        self.input = self.messages = None  # or the files would be in memory twice
        return request


class ScoreBody(PoolingBody):
    """Documents, with one query for all or one for each. vLLM has had several names for both."""

    queries: Contents = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: Contents = Field(
        validation_alias=AliasChoices("documents", "text_2", "data_2", "items")
    )

    def to_request(self) -> pb.ScoreRequest:
        request = self.score_request(self.queries, self.documents)
        self.queries = self.documents = []
        return request


class RerankBody(PoolingBody):
    """Documents to put in order for a query."""

    query: Content
    documents: Contents
    top_n: int | None = Field(None, ge=0)  # 0 keeps them all, as in vLLM
    return_documents: bool | None = None

    def to_request(self) -> pb.ScoreRequest:
        request = self.score_request([self.query], self.documents)
        self.documents = []
        return request
