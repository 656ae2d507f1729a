"""Vectors and scores, against transformers and sentence-transformers."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.support import clips
from tests.support.adapters import lora_modules, save_language_adapter
from tests.support.checkpoints import FAMILIES, case, edit_json
from tests.support.documents import rendered, text_pdf
from tests.support.pictures import photo
from tests.support.pooling import TEXTS, save_embedder, save_reranker
from tests.support.reference import reference_for
from tests.support.stack import running_stack, serve
from triptych import TriptychError, document, message
from triptych.errors import StartupError

PICTURES = [photo("chelsea", (200, 90)), photo("rocket", (70, 180))]
INPUTS = [
    *(message("user", text) for text in TEXTS),
    message("user", "", PICTURES[:1]),
    message("user", "Both", PICTURES),
]


def assert_close(ours, theirs):
    assert_allclose(ours, theirs, rtol=0, atol=1e-4)


async def assert_embeds(stack, reference, inputs=INPUTS, **options):
    """Together, and then each alone from the caches."""
    expected = [reference.embedding([each]) for each in inputs]
    assert_close(await stack.client.embeddings(inputs, **options), expected)
    for each, vector in zip(inputs, expected, strict=True):
        assert_close(await stack.client.embeddings([each], **options), [vector])


def pooling_stack(model, topology="e+p", **options):
    return running_stack(str(model), topology=topology, max_batch_tokens=48, **options)


@pytest.mark.parametrize("family", [case(each) for each in FAMILIES])
async def test_every_family_gives_its_last_state(tiny, family):
    async with pooling_stack(tiny(family), runner="pooling") as stack:
        await assert_embeds(stack, reference_for(stack.model))
        await stack.assert_nothing_held()


async def test_a_page_a_video_and_an_adapter(tiny, tmp_path):
    base, pdf = tiny("qwen3_vl"), text_pdf("One", "Two")
    adapter = save_language_adapter(base, tmp_path)
    adapter.reference.model = adapter.reference.model.get_base_model()
    modules = lora_modules({"tuned": adapter})
    async with pooling_stack(base, "ep", runner="pooling", lora_modules=modules) as stack:
        reference = reference_for(base)
        await assert_embeds(stack, reference, [message("user", "", videos=[clips.video()])])
        page = await stack.client.embeddings([message("user", "", files=[document(pdf, "2")])])
        assert_close(page, [reference.embedding([message("user", "", rendered(pdf)[1:])])])
        await assert_embeds(stack, adapter.reference, model="tuned")


@pytest.mark.parametrize("fast_paths", [True, False])
@pytest.mark.parametrize(
    ("family", "form"),
    [
        ("qwen3", {"plain": True}),
        ("llama", {"plain": True, "mode": "mean", "normalises": False}),
        ("qwen2", {}),
        ("qwen3_5_text", {"mode": "mean"}),
    ],
)
async def test_text_as_sentence_transformers_embeds_it(tiny, tmp_path, family, form, fast_paths):
    theirs = save_embedder(tiny(family), tmp_path, **form)
    async with pooling_stack(tmp_path, "p", fast_paths=fast_paths) as stack:
        for _ in range(2):
            assert_close(await stack.client.embeddings(TEXTS), theirs.encode(TEXTS))
        queries, documents = theirs.encode_query(TEXTS), theirs.encode_document(TEXTS)
        assert_close(await stack.client.embeddings(TEXTS, input_type="query"), queries)
        scores = await stack.client.score(TEXTS[0], TEXTS)
        assert_close(scores, theirs.similarity(queries[0], documents)[0])


async def test_images_as_sentence_transformers_embeds_them(tiny, tmp_path):
    theirs = save_embedder(tiny("qwen3_vl"), tmp_path)
    async with pooling_stack(tmp_path) as stack:
        ours = await stack.client.embeddings([message("user", "", [each]) for each in PICTURES])
        assert_close(ours, theirs.encode(PICTURES))
        ours = await stack.client.embeddings(TEXTS, input_type="query")
        assert_close(ours, theirs.encode_query(TEXTS))


@pytest.mark.parametrize("family", ["qwen3", "llama"])
async def test_a_reranker(tiny, tmp_path, family):
    theirs = save_reranker(tiny(family), tmp_path)
    pairs = [("Who sleeps?", each) for each in TEXTS]
    async with pooling_stack(tmp_path, "p") as stack:
        for _ in range(2):
            assert_close(await stack.client.score("Who sleeps?", TEXTS), theirs.predict(pairs))
        instructed = await stack.client.score("Who sleeps?", TEXTS, instruction="Judge")
        assert_close(instructed, theirs.predict(pairs, prompt="Judge"))
        assert np.ptp(instructed) > 0.01
        with pytest.raises(TriptychError, match="reranker"):
            await stack.client.embeddings(["Hi"])


async def test_a_reranker_of_images(tiny, tmp_path):
    theirs = save_reranker(tiny("qwen3_vl"), tmp_path, "any-to-any")
    async with pooling_stack(tmp_path) as stack:
        ours = await stack.client.score("A cat", [message("user", "", [each]) for each in PICTURES])
        assert_close(ours, theirs.predict([("A cat", each) for each in PICTURES]))


async def test_a_pooling_model_has_no_decode_unless_told_to_generate(tiny, tmp_path):
    save_embedder(tiny("qwen3"), tmp_path)
    with pytest.raises(StartupError, match="needs no decode worker"):
        async with serve("decode", str(tmp_path)):
            pass
    async with running_stack(str(tmp_path), topology="pd", runner="generate") as stack:
        chat = [message("user", "Hi")]
        answer = await stack.client.generate(chat, temperature=0, max_tokens=8)
        reference_for(tiny("qwen3")).assert_parity(answer, chat, 8)


def add_dense_layer(folder):
    modules = json.loads((folder / "modules.json").read_text())
    modules.insert(2, {"type": "sentence_transformers.models.Dense", "path": "2_Dense"})
    (folder / "modules.json").write_text(json.dumps(modules))


REFUSED = {
    "Dense": add_dense_layer,
    "cls": lambda folder: edit_json(folder / "1_Pooling/config.json", pooling_mode="cls"),
    "1_Pooling": lambda folder: (folder / "1_Pooling/config.json").unlink(),
    "own code": lambda folder: edit_json(folder / "config.json", auto_map={"AutoModel": "my.Own"}),
    "is_causal": lambda folder: edit_json(folder / "config.json", is_causal=False),
}


@pytest.mark.parametrize("cause", REFUSED)
async def test_what_would_give_other_vectors_is_refused_at_start(tiny, tmp_path, cause):
    save_embedder(tiny("qwen3"), tmp_path)
    REFUSED[cause](tmp_path)
    with pytest.raises(StartupError, match=cause):
        async with serve("prefill", str(tmp_path)):
            pass
