"""Tiny models that say what a test tells them to, in each format of tool calls.

The real engine runs. A script only makes its next token by far the likeliest, so a grammar can
still rule that token out. The tokenizers have a token for each byte and each control token, so an
answer is split at every place where one can be.

    async with scripted_stack(tiny, tmp_path, "xml") as stack:
        stack.say("Hm.</think>Hello")
"""

import json
import shutil
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from transformers import AutoProcessor

from tests.support.checkpoints import edit_json
from tests.support.stack import running_stack
from triptych.runner import executor

FAMILY_OF = {
    "json": "qwen3_vl",
    "xml": "qwen3_5_shallow",
    "gemma": "gemma4_shallow",
    "none": "smolvlm",
}
USUAL_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
GEMMA_TAGS = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
CONTENT = """{% macro content(parts) %}{% if parts is string %}{{ parts }}{% else %}\
{% for part in parts %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}\
{% endfor %}{% endif %}{% endmacro %}"""
# The calls and the opening of an answer, as each format's published templates write them.
CALLS = {
    "json": "<tool_call>{{ '\\n' }}{{ call | tojson }}{{ '\\n' }}</tool_call>",
    "xml": "<tool_call>{{ '\\n' }}<function={{ call.name }}>{{ '\\n' }}"
    "{% for key, value in call.arguments | items %}<parameter={{ key }}>{{ '\\n' ~ value ~ '\\n' }}"
    "</parameter>{{ '\\n' }}{% endfor %}</function>{{ '\\n' }}</tool_call>",
    "gemma": "<|tool_call>call:{{ call.name }}{{ call.arguments | tojson }}<tool_call|>",
}
OPENINGS = {
    "json": "",
    "xml": "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}",
    "gemma": "{% if enable_thinking is false %}{{ '<|channel>thought\\n<channel|>' }}{% endif %}",
}


def chat_template(call_format, image):
    earlier_text = "content(message.content)"
    if call_format == "xml":
        earlier_text += ".split('</think>')[-1].lstrip('\\n')"
    return (
        CONTENT.replace("IMAGE", image)
        + "{% for tool in tools or [] %}tool: {{ tool.function | tojson }}</s>{% endfor %}"
        + "{% for message in messages %}{{ message.role }}: "
        + "{{ "
        + earlier_text
        + " if message.role == 'assistant' else content(message.content) }}"
        + "{% for each in message.tool_calls or [] %}{% set call = each.function %}"
        + CALLS[call_format]
        + "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}assistant:"
        + OPENINGS[call_format]
        + "{% endif %}"
    )


def scripted_checkpoint(tiny, folder, call_format):
    """A tiny checkpoint with that format's tokens, in place of some that no script needs."""
    source = tiny(FAMILY_OF[call_format])
    if call_format == "none":
        return source
    folder = shutil.copytree(source, Path(folder) / call_format)
    tags = GEMMA_TAGS if call_format == "gemma" else USUAL_TAGS
    content = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, added = content["model"]["vocab"], content["added_tokens"]
    # These spell the bytes from 0xF5 up, which UTF-8 never has.
    for tag, unused in zip(tags, "õö÷øù", strict=False):
        vocabulary[tag] = vocabulary.pop(unused)
        special = call_format == "gemma"
        added.append(added[0] | {"id": vocabulary[tag], "content": tag, "special": special})
    edit_json(folder / "tokenizer.json", **content)
    image = "<|image|>" if call_format == "gemma" else "<|vision_start|><|image_pad|><|vision_end|>"
    (folder / "chat_template.jinja").write_text(chat_template(call_format, image))
    return str(folder)


class Script:
    """What every answer says, followed by end-of-text. With no script, the model is itself."""

    def __init__(self, model):
        self.tokenizer = AutoProcessor.from_pretrained(model).tokenizer
        self.token_ids = []

    def say(self, *pieces):
        """A tag within one piece is its token. Split over two pieces, it is spelt out."""
        encoded = (self.tokenizer.encode(each, add_special_tokens=False) for each in pieces)
        self.token_ids = [each for ids in encoded for each in ids] + [self.tokenizer.eos_token_id]

    def draw(self, logits, transcripts, counts, original=executor.draw):
        for scores, transcript in zip(logits, transcripts, strict=True):
            if transcript.generated < len(self.token_ids):
                scores[self.token_ids[transcript.generated]] += 1000
        return original(logits, transcripts, counts)


@asynccontextmanager
async def scripted_stack(tiny, folder, call_format, start=running_stack, **options):
    """A stack with `script`, `say` and `tokenizer`. Only one may be open at a time."""
    model = scripted_checkpoint(tiny, folder, call_format)
    script = Script(model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executor, "draw", script.draw)
        async with start(model, **options) as stack:
            stack.script, stack.say, stack.tokenizer = script, script.say, script.tokenizer
            yield stack
