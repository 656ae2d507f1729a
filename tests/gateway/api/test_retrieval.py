"""`/v1/embeddings`, `/score` and `/rerank`, and `batch` on them."""

import json

import numpy as np
import openai
import pytest

from tests.cli.test_batch import results_in
from tests.cli.test_choosing_a_model import command
from tests.models.test_pooling import PICTURES, assert_close
from tests.support.documents import file_part, text_pdf
from tests.support.pictures import data_url
from tests.support.pooling import TEXTS
from tests.support.stack import running_stack
from triptych import document, message

IMAGE = {"type": "image_url", "image_url": {"url": data_url(PICTURES[0])}}
PDF = text_pdf("One", "Two")


@pytest.fixture(scope="module")
async def embedder(tiny):
    options = {"runner": "pooling", "max_inputs": 300}
    async with running_stack(tiny("qwen3_vl"), topology="e+p", **options) as stack:
        yield stack
        await stack.assert_nothing_held()


async def post(stack, route, **body):
    reply = await stack.http.post(route, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


async def vectors(stack, **body):
    return [each["embedding"] for each in (await post(stack, "/v1/embeddings", **body))["data"]]


async def test_openais_client(embedder):
    expected = np.array(await embedder.client.embeddings(TEXTS))
    async with openai.AsyncOpenAI(base_url=f"{embedder.gateway.url}/v1", api_key="none") as sdk:
        reply = await sdk.embeddings.create(model=embedder.model, input=TEXTS)
        assert_close([each.embedding for each in reply.data], expected)
        assert reply.usage.total_tokens == reply.usage.prompt_tokens > len("".join(TEXTS))
        short = await sdk.embeddings.create(model=embedder.model, input=TEXTS[0], dimensions=8)
        assert_close(short.data[0].embedding, expected[0, :8] / np.linalg.norm(expected[0, :8]))


async def test_files_in_a_list_or_in_messages(embedder):
    expected = await embedder.client.embeddings(
        [
            message("user", "", PICTURES[:1]),
            message("user", "A cat", PICTURES[:1]),
            message("user", "", files=[document(PDF, "2")]),
        ]
    )
    both = {"content": [IMAGE, {"type": "text", "text": "A cat"}]}
    assert_close(await vectors(embedder, input=[IMAGE, both, file_part(PDF, pages="2")]), expected)
    assert_close(await vectors(embedder, messages=[{"role": "user"} | both]), expected[1:2])


async def test_a_long_list_keeps_its_order(embedder):
    texts = [f"Line {number}" * (1 + number % 7) for number in range(300)]
    together = await vectors(embedder, input=texts)
    assert_close(together[::37], [(await vectors(embedder, input=each))[0] for each in texts[::37]])


async def test_a_typed_control_token_stays_text(embedder):
    async def count(text):
        return (await post(embedder, "/v1/embeddings", input=text))["usage"]["prompt_tokens"]

    assert await count("<|image_pad|></s>") == await count("x" * 17)


@pytest.mark.parametrize("route", ["/rerank", "/v1/rerank", "/v2/rerank"])
async def test_scores_and_their_order(embedder, route):
    documents = [*TEXTS, IMAGE]
    [query, *others] = np.array(await vectors(embedder, input=["A kitten", *documents]))
    cosines = others @ query
    scored = await post(embedder, "/score", text_1="A kitten", text_2=documents)
    assert_close([each["score"] for each in scored["data"]], cosines)
    ranked = await post(embedder, route, query="A kitten", documents=documents, top_n=3)
    assert [each["index"] for each in ranked["results"]] == list(np.argsort(-cosines)[:3])
    assert_close([each["relevance_score"] for each in ranked["results"]], -np.sort(-cosines)[:3])


DAMAGED = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/v1/embeddings", {}, "either `input` or `messages`"),
        ("/v1/embeddings", {"input": []}, "1 to 300 inputs"),
        ("/v1/embeddings", {"input": ["a"] * 301}, "--max-inputs"),
        ("/v1/embeddings", {"input": [[5, 6]]}, "check_embedding_ctx_length"),
        ("/v1/embeddings", {"input": [5, 6]}, "token ids"),
        ("/v1/embeddings", {"input": ["a", "b" * 2000]}, "input 1"),
        ("/v1/embeddings", {"input": ["a", IMAGE, DAMAGED]}, "input 2"),
        ("/v1/embeddings", {"input": "a", "dimensions": 65}, "from 1 to 64"),
        ("/v1/embeddings", {"input": "a", "dimension": 8}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "input_type": "querry"}, "document, query"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["a", "b", "c"]}, "one query"),
        ("/rerank", {"query": "a", "documents": ["a", DAMAGED]}, "document 1"),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "a"}]},
            "embedding model",
        ),
        ("/v1/completions", {"prompt": "a"}, "embedding model"),
    ],
)
async def test_a_bad_request_names_its_cause(embedder, route, body, cause):
    reply = await embedder.http.post(route, json=body)
    assert (reply.status_code, cause in reply.text) == (400, True), reply.text


async def test_a_model_that_generates_gives_no_vectors(stack):
    reply = await stack.http.post("/v1/embeddings", json={"input": "a"})
    assert (reply.status_code, "--runner" in reply.text) == (400, True), reply.text


async def test_batch(embedder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.pdf").write_bytes(PDF)
    result = await command(embedder, "batch in -o pages.jsonl --embed --per-page")
    assert result.exit_code == 0, result.output
    [page] = results_in(tmp_path / "pages.jsonl")["a.pdf#page=2"]["response"]["body"]["data"]
    assert_close([page["embedding"]], await vectors(embedder, input=file_part(PDF, pages="2")))

    line = {"custom_id": "a", "url": "/v1/embeddings", "body": {"input": "A cat"}}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    assert (await command(embedder, "batch in.jsonl -o lines.jsonl")).exit_code == 0
    [text] = results_in(tmp_path / "lines.jsonl")["a"]["response"]["body"]["data"]
    assert_close([text["embedding"]], await vectors(embedder, input="A cat"))
