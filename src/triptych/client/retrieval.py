"""What a client sends to an embedding model or a reranker."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

from triptych import v1 as pb
from triptych.client.conversation import message
from triptych.protocol.processor_options import read_processor_options

# A text, a `message()` that may hold files, or a whole conversation.
Input: TypeAlias = str | pb.Message | Sequence[pb.Message]


class ScoreOptions(TypedDict, total=False):
    """The keyword arguments of `score`. docs/guides/search.md describes them."""

    model: str | None
    cache_salt: str | None
    mm_processor_kwargs: Mapping[str, Any] | None
    instruction: str | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    add_special_tokens: bool | None


class EmbeddingOptions(ScoreOptions, total=False):
    """The keyword arguments of `embeddings`."""

    input_type: str | None
    dimensions: int | None


def embeddings_request(inputs: Sequence[Input], options: EmbeddingOptions) -> pb.EmbeddingsRequest:
    rest: dict[str, Any] = dict(options)
    own = {name: rest.pop(name, None) for name in ("input_type", "dimensions")}
    return pb.EmbeddingsRequest(inputs=_inputs(inputs), options=_options(rest), **own)


def score_request(
    query: Input, documents: Sequence[Input], options: ScoreOptions
) -> pb.ScoreRequest:
    return pb.ScoreRequest(
        queries=_inputs([query]), documents=_inputs(documents), options=_options(options)
    )


def _options(given: Mapping[str, Any]) -> pb.PoolingOptions:
    processor = read_processor_options(given.get("mm_processor_kwargs"))
    return pb.PoolingOptions(**{**given, "mm_processor_kwargs": processor})


def _inputs(inputs: Sequence[Input]) -> list[pb.Input]:
    if isinstance(inputs, str):
        raise TypeError("give a list of inputs, and not one text")
    turns = (message("user", each) if isinstance(each, str) else each for each in inputs)
    return [pb.Input(messages=[each] if isinstance(each, pb.Message) else each) for each in turns]
