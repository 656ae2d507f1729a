"""The routes of a pooling model, and the JSON that they answer with."""

import asyncio
import base64
import time
from functools import partial
from typing import Any

import numpy as np
from fastapi import APIRouter, Request
from fastapi.responses import Response

from triptych import v1 as pb
from triptych.settings import Limits
from triptych.telemetry.requests import current_request
from triptych_gateway.api.body_reader import BodyReader
from triptych_gateway.api.openai.errors import error_response
from triptych_gateway.api.openapi import json_body
from triptych_gateway.api.retrieval.bodies import EmbeddingsBody, RerankBody, ScoreBody
from triptych_gateway.api.stoppable import ComputedResponse
from triptych_gateway.gateway import Gateway

Json = dict[str, Any]


def retrieval_routes(gateway: Gateway, bodies: BodyReader) -> APIRouter:
    routes = APIRouter()

    async def embeddings(body: EmbeddingsBody, request: pb.EmbeddingsRequest) -> Json:
        reply = await gateway.retrieval.embeddings(request)
        data = await asyncio.to_thread(_embeddings, reply, body.encoding_format == "base64")
        return _heading(reply) | {"data": data}

    async def score(body: ScoreBody, request: pb.ScoreRequest) -> Json:
        reply = await gateway.retrieval.score(request)
        data = [
            {"object": "score", "index": at, "score": each} for at, each in enumerate(reply.scores)
        ]
        return _heading(reply) | {"data": data}

    async def rerank(body: RerankBody, request: pb.ScoreRequest) -> Json:
        reply = await gateway.retrieval.score(request)
        best = sorted(enumerate(reply.scores), key=lambda each: -each[1])[: body.top_n or None]
        results: list[Json] = [{"index": at, "relevance_score": each} for at, each in best]
        if body.return_documents is not False:
            for result in results:
                parts = request.documents[result["index"]].messages[0].parts
                result["document"] = {"text": "".join(part.text for part in parts)}
        return _heading(reply) | {"results": results}

    def add(kind: Any, compute: Any, *paths: str) -> None:
        def read(text: bytes, limits: Limits) -> tuple[Any, Any]:
            return (body := kind.read(text, limits)), body.to_request()

        async def respond(request: Request) -> Response:
            return ComputedResponse(
                partial(compute, *await bodies.read(request, read)), error_response
            )

        for path in paths:
            name = path.strip("/").replace("/", "_")
            routes.post(path, name=name, openapi_extra=json_body(kind))(respond)

    add(EmbeddingsBody, embeddings, "/v1/embeddings")
    add(ScoreBody, score, "/score", "/v1/score")
    add(RerankBody, rerank, "/rerank", "/v1/rerank", "/v2/rerank")
    return routes


def _heading(reply: pb.EmbeddingsResponse | pb.ScoreResponse) -> Json:
    tokens = reply.usage.prompt_tokens
    cached = {"cached_tokens": reply.usage.cached_tokens}
    return {
        "id": current_request().own_id,
        "object": "list",
        "created": int(time.time()),
        "model": current_request().model,
        "system_fingerprint": reply.system_fingerprint,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "prompt_tokens_details": cached},
    }


def _embeddings(reply: pb.EmbeddingsResponse, in_base64: bool) -> list[Json]:
    def written(vector: pb.Vector) -> object:
        values = list(vector.values)
        return base64.b64encode(np.array(values, "<f4").data).decode() if in_base64 else values

    return [
        {"object": "embedding", "index": index, "embedding": written(vector)}
        for index, vector in enumerate(reply.vectors)
    ]
