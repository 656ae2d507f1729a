"""The parts that the tiny checkpoints of all families are made of."""

import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

CONTEXT_TOKENS = 1024
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}


def byte_tokenizer(specials, adds_bos=False, words=0, **named):
    """Each byte of a prompt is a token. `words` are further tokens, which only answers have."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    alphabet += [f"Ġ{number}" for number in range(words)]
    tokenizer = Tokenizer(models.BPE({byte: at for at, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<pad>", *specials, *named.values()])
    if adds_bos:
        bos = ("<s>", tokenizer.token_to_id("<s>"))
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[bos])
    return hf.TokenizersBackend(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        extra_special_tokens=named,
    )


def chat_template(image, **clips):
    others = "".join(f"{{% elif part.type == '{kind}' %}}{text}" for kind, text in clips.items())
    return (
        "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
        "{% if part.type == 'image' %}" + image + others + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}</s>\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )


def text_config(tokenizer, **extra):
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT_TOKENS,
        "initializer_range": 0.2,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        **extra,
    }
