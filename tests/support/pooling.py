"""Tiny embedding models and rerankers, saved by sentence-transformers, their reference."""

from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling

PROMPTS = {"query": "Find its page: "}
TEXTS = ["A cat", "The kitten sleeps on the warm mat. " * 5, "Un café, s'il vous plaît", "7"]


def save_embedder(base, folder, mode="lasttoken", normalises=True, plain=False):
    """`plain` leaves the chat template out, as Qwen3-Embedding does."""
    text = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
    form = {"modality_config": text, "module_output_name": "token_embeddings"} if plain else {}
    modules = [Transformer(base, **form), Pooling(64, mode), *[Normalize()] * normalises]
    SentenceTransformer(modules=modules, prompts=PROMPTS, device="cpu").save(
        str(folder), create_model_card=False
    )
    return SentenceTransformer(str(folder), device="cpu")


def save_reranker(base, folder, task="text-generation"):
    opening = {"chat_template": {"add_generation_prompt": True}}
    model = Transformer(base, transformer_task=task, processing_kwargs=opening)
    score = LogitScore(*model.tokenizer.convert_tokens_to_ids(["y", "n"]))
    CrossEncoder(modules=[model, score], device="cpu").save(str(folder), create_model_card=False)
    return CrossEncoder(str(folder), device="cpu")
