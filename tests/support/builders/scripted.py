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
    "mistral": "mistral3",
    "none": "smolvlm",
}
USUAL_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TAGS = {
    "gemma": ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<box>"],
    "mistral": ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "<box>"],
}
IMAGES = {"gemma": "<|image|>", "mistral": "[IMG]"}
CONTENT = """{% macro content(parts) %}{% if parts is string %}{{ parts }}{% else %}\
{% for part in parts %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}\
{% endfor %}{% endif %}{% endmacro %}\
{% for tool in tools or [] %}tool: {{ tool.function | tojson }}</s>{% endfor %}"""
# Each has the behaviour of its format's published templates, in words of our own.
QWEN = """{% for message in messages %}{{ message.role }}: \
{% if message.reasoning_content and message.tool_calls %}\
<think>{{ message.reasoning_content }}</think>{% endif %}\
{{ EARLIER_TEXT if message.role == 'assistant' else content(message.content) }}\
{% for each in message.tool_calls or [] %}{% set call = each.function %}CALL{% endfor %}</s>\
{% endfor %}{% if add_generation_prompt %}assistant:OPENING{% endif %}"""
EFFORT = """{% if reasoning_effort is defined %}\
{% if reasoning_effort not in ('low', 'medium', 'xhigh') %}{{ raise_exception('effort') }}\
{% endif %}effort {{ reasoning_effort }}</s>{% endif %}"""
XML_CALL = """<tool_call>{{ '\\n' }}<function={{ call.name }}>{{ '\\n' }}\
{% for key, value in call.arguments | items %}<parameter={{ key }}>{{ '\\n' ~ value ~ '\\n' }}\
</parameter>{{ '\\n' }}{% endfor %}</function>{{ '\\n' }}</tool_call>"""
# Results lie inside the model's turn, and a message's text comes after them and ends that turn.
GEMMA = """{% macro value(it) %}{% if it is string %}<|"|>{{ it }}<|"|>{% elif it is mapping %}\
{{ '{' }}{% for key, each in it | dictsort %}{{ key }}:{{ value(each) }}{{ ',' * (not loop.last) }}\
{% endfor %}{{ '}' }}{% elif it is sequence %}[{% for each in it %}{{ value(each) }}\
{{ ',' * (not loop.last) }}{% endfor %}]{% else %}{{ it | tojson }}{% endif %}{% endmacro %}\
{% for message in messages %}{% if message.role != 'tool' %}\
{% if loop.first or message.role != 'assistant' or loop.previtem.role != 'tool' %}\
{{ message.role }}: {% endif %}\
{% if message.reasoning_content and message.tool_calls %}\
<|channel>thought{{ '\\n' ~ message.reasoning_content }}<channel|>{% endif %}\
{% for each in message.tool_calls or [] %}\
<|tool_call>call:{{ each.function.name }}{{ value(each.function.arguments) }}<tool_call|>\
{% endfor %}{% for each in message.tool_calls or [] %}\
{% for result in messages if result.tool_call_id == each.id %}\
({{ each.function.name }}: {{ content(result.content) }}){% endfor %}{% endfor %}\
{{ content(message.content) }}{% if message.content or not message.tool_calls %}</s>{% endif %}\
{% endif %}{% endfor %}{% if add_generation_prompt and messages[-1].role != 'tool' %}assistant:\
{% if enable_thinking is false %}{{ '<|channel>thought\\n<channel|>' }}{% endif %}{% endif %}"""
MISTRAL = """{% for message in messages %}{{ message.role }}: {% if message.role == 'tool' %}\
{% if message.tool_call_id | length != 9 %}{{ raise_exception('an id has 9 characters') }}\
{% endif %}{{ message.content | string }}\
{% elif message.role == 'user' and not loop.first and loop.previtem.role == 'tool' %}\
{{ raise_exception('roles must alternate') }}{% elif message.content is string %}\
{{ message.content }}{% else %}{% for part in message.content %}{% if part.type == 'thinking' %}\
[THINK]{{ part.thinking }}[/THINK]{% else %}{{ content([part]) }}{% endif %}{% endfor %}{% endif %}\
{% for each in message.tool_calls or [] %}\
[TOOL_CALLS]{{ each.function.name }}[ARGS]{{ each.function.arguments | tojson }}{% endfor %}</s>\
{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"""
TEMPLATES = {
    "json": QWEN.replace("EARLIER_TEXT", "content(message.content)")
    .replace("CALL", "<tool_call>{{ '\\n' }}{{ call | tojson }}{{ '\\n' }}</tool_call>")
    .replace("OPENING", ""),
    "xml": EFFORT
    + QWEN.replace("EARLIER_TEXT", "content(message.content).split('</think>')[-1].lstrip('\\n')")
    .replace("CALL", XML_CALL)
    .replace(
        "OPENING",
        "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}",
    ),
    "gemma": GEMMA,
    "mistral": MISTRAL,
}


def scripted_checkpoint(tiny, folder, call_format):
    """A tiny checkpoint with that format's tokens, in place of some that no script needs."""
    source = tiny(FAMILY_OF[call_format])
    if call_format == "none":
        return source
    folder = shutil.copytree(source, Path(folder) / call_format)
    tags = TAGS.get(call_format, USUAL_TAGS)
    content = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, added = content["model"]["vocab"], content["added_tokens"]
    # These spell the bytes from 0xF5 up, which UTF-8 never has.
    for tag, unused in zip(tags, "õö÷øùú", strict=False):
        vocabulary[tag] = vocabulary.pop(unused)
        special = call_format in TAGS
        added.append(added[0] | {"id": vocabulary[tag], "content": tag, "special": special})
    edit_json(folder / "tokenizer.json", **content)
    image = IMAGES.get(call_format, "<|vision_start|><|image_pad|><|vision_end|>")
    template = CONTENT.replace("IMAGE", image) + TEMPLATES[call_format]
    (folder / "chat_template.jinja").write_text(template)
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


def with_context(tiny, folder):
    """Like `tiny`, with a context that holds an agent's conversation."""

    def longer(family):
        config = shutil.copytree(tiny(family), folder / "longer") / "config.json"
        change = {"max_position_embeddings": 4096}
        text_config = json.loads(config.read_text()).get("text_config")  # some are flat
        edit_json(config, **{"text_config": text_config | change} if text_config else change)
        return str(config.parent)

    return longer


def call_text(call_format, name, arguments):
    """A call as a model of that format writes it."""
    if call_format == "gemma":
        return f"<|tool_call>call:{name}{_with_bare_keys(arguments)}<tool_call|>"
    if call_format == "mistral":
        return f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments, ensure_ascii=False)}"
    body = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    if call_format == "xml":
        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
        tags = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
        body = f"<function={name}>\n{tags}</function>"
    return f"<tool_call>\n{body}\n</tool_call>"


def thought_text(call_format, thought):
    return {
        "json": f"<think>\n{thought}\n</think>\n\n",
        "xml": f"{thought}\n</think>\n\n",  # the template opens it
        "gemma": f"<|channel>thought\n{thought}\n<channel|>",
        "mistral": f"[THINK]{thought}[/THINK]",
        "none": "",
    }[call_format]


def _with_bare_keys(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_with_bare_keys(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_with_bare_keys, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)
