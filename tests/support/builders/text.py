"""Tiny language models that have no tower."""

import transformers as hf

from tests.support.builders.parts import byte_tokenizer, text_config
from tests.support.builders.qwen import QWEN_HYBRID_LAYERS

TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
OPTIONS = {
    "llama": {"rope_parameters": LLAMA_3 | {"rope_theta": 10000.0}},
    "qwen2": {},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "qwen3_5_text": QWEN_HYBRID_LAYERS,
}


def text_only(family):
    tokenizer = byte_tokenizer([], adds_bos=family == "llama")
    tokenizer.chat_template = TEMPLATE
    return tokenizer, hf.CONFIG_MAPPING[family](**text_config(tokenizer, **OPTIONS[family]))
