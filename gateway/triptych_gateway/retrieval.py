"""Embeddings and scores, as requests to pool and the arithmetic on what comes back."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.models.checkpoint import Checkpoint
from triptych_gateway.request.generation import GenerationRequest


class Pooled(NamedTuple):
    """What the workers made of some requests."""

    values: list[Sequence[float]]
    usage: pb.Usage
    system_fingerprint: str


class Retrieval:
    """What a pooling model is asked, for the gRPC messages that the HTTP routes make too."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        most_inputs: int,
        pool: Callable[[list[GenerationRequest]], Awaitable[Pooled]],
    ) -> None:
        self._is_reranker = checkpoint.task == "score"
        self._normalises = bool(checkpoint.pooling and checkpoint.pooling.normalises)
        self._width: int = checkpoint.family.text_config.hidden_size
        self._most_inputs = most_inputs
        self._pool = pool

    async def embeddings(self, request: pb.EmbeddingsRequest) -> pb.EmbeddingsResponse:
        dimensions = request.dimensions if request.HasField("dimensions") else self._width
        if not 1 <= dimensions <= self._width:
            raise InvalidRequest(f"dimensions must be from 1 to {self._width}, not {dimensions}")
        check_count("inputs", len(request.inputs), self._most_inputs)
        pooled = await self._pool(
            _to_embed(request.inputs, request.options, "input", request.input_type)
        )
        response = pb.EmbeddingsResponse(
            usage=pooled.usage, system_fingerprint=pooled.system_fingerprint
        )

        def add_vectors() -> None:
            for values in pooled.values:
                vector = np.array(values[:dimensions])
                response.vectors.add(
                    values=(_unit(vector) if self._normalises else vector).tolist()
                )

        await asyncio.to_thread(add_vectors)
        return response

    async def score(self, request: pb.ScoreRequest) -> pb.ScoreResponse:
        queries, documents, options = request.queries, request.documents, request.options
        check_count("documents", len(documents), self._most_inputs)
        if len(queries) not in (1, len(documents)):
            raise InvalidRequest("give one query, or one for each document")
        if self._is_reranker:
            pooled = await self._pool(_to_rerank(queries, documents, options))
            scores = np.exp(-np.logaddexp(0, [-log_odds for [log_odds] in pooled.values]))
        else:
            for_documents = pb.PoolingOptions.FromString(options.SerializeToString())
            for_documents.ClearField("instruction")
            pooled = await self._pool(
                _to_embed(queries, options, "query", "query")
                + _to_embed(documents, for_documents, "document", "document")
            )
            scores = await asyncio.to_thread(_cosines, pooled.values, len(queries))
        return pb.ScoreResponse(
            scores=scores.tolist(), usage=pooled.usage, system_fingerprint=pooled.system_fingerprint
        )


def check_count(things: str, count: int, most: int) -> None:
    if not 1 <= count <= most:
        raise InvalidRequest(f"there must be 1 to {most} {things} (--max-inputs), not {count}")


def _to_embed(
    inputs: Sequence[pb.Input], options: pb.PoolingOptions, noun: str, input_type: str
) -> list[GenerationRequest]:
    return [
        _request("embed", each.messages, options, f"{noun} {index}", input_type)
        for index, each in enumerate(inputs)
    ]


def _to_rerank(
    queries: Sequence[pb.Input], documents: Sequence[pb.Input], options: pb.PoolingOptions
) -> list[GenerationRequest]:
    if any(len(each.messages) != 1 for each in (*queries, *documents)):
        raise InvalidRequest("a reranker takes each query and each document as one message")
    pairs = (
        [*queries[at % len(queries)].messages, *each.messages] for at, each in enumerate(documents)
    )
    return [_request("score", pair, options, f"document {at}") for at, pair in enumerate(pairs)]


def _request(
    task: str,
    messages: Sequence[pb.Message],
    options: pb.PoolingOptions,
    label: str,
    input_type: str = "",
) -> GenerationRequest:
    chosen = {field.name: value for field, value in options.ListFields()}
    return GenerationRequest(
        messages, pb.Sampling(), task=task, label=label, input_type=input_type, **chosen
    )


def _cosines(vectors: list[Sequence[float]], queries: int) -> NDArray[np.float64]:
    units = _unit(np.array(vectors))
    return np.asarray((units[:queries] * units[queries:]).sum(axis=1))


def _unit(vectors: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12))
