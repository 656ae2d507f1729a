"""How the cost of taking in a request grows with its size. Needs no running stack.

For each kind of input, times the gateway's work at a usual size and at ten times that.
"""

import asyncio
import base64
import io
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from PIL import Image

from triptych import v1 as pb
from triptych.models.checkpoint import Checkpoint
from triptych.rpc.admission import QueueLimit, Reservation
from triptych.settings import FrontSettings
from triptych_gateway.api.openai.chat_request import read_chat_request
from triptych_gateway.inputs.preparer import Preparer
from triptych_gateway.outputs.answer import AnswerStream
from triptych_gateway.outputs.answer_parser import AnswerParser
from triptych_gateway.outputs.detokenizer import Detokenizer, TextDecoder
from triptych_gateway.outputs.schema_check import AnswerChecks

ROUNDS = 7
SENTENCE = "The cat sat on the mat and looked outside. "
Request = dict[str, Any]


def saying(content: Any, **options: Any) -> Request:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1} | options


def picture(width: int, height: int) -> dict[str, Any]:
    file = io.BytesIO()
    Image.effect_noise((width, height), 20).convert("RGB").save(file, "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def schema(fields: int) -> dict[str, Any]:
    properties = {f"field_{at}": {"type": "string"} for at in range(fields)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def stops(count: int) -> list[str]:
    return [f"The cat sat on the {at}" for at in range(count)]


def tools(count: int) -> list[dict[str, Any]]:
    return [{"function": {"name": f"tool_{at}", "parameters": schema(10)}} for at in range(count)]


# Each takes the multiple of the usual size.
INPUTS: dict[str, Callable[[int], Request]] = {
    "3,000 characters": lambda times: saying(SENTENCE * 70 * times),
    "20 messages": lambda times: saying("", messages=saying(SENTENCE)["messages"] * 20 * times),
    "3 images": lambda times: saying([picture(640, 480)] * 3 * times),
    "A JPEG of 3 megapixels": lambda times: saying([picture(2000, 1500 * times)]),
    "A schema of 30 fields": lambda times: saying("Hi", guided_json=schema(30 * times)),
    "300 choices": lambda times: saying("Hi", guided_choice=stops(300 * times)),
    "300 biased tokens": lambda times: saying(
        "Hi", logit_bias=dict.fromkeys(range(300 * times), 1)
    ),
    "n of 8": lambda times: saying("Hi", n=8 * times),
    "An answer of 500 tokens": lambda times: saying("Hi", max_tokens=500 * times, stop=stops(4)),
    "4 stop strings": lambda times: saying("Hi", max_tokens=500, stop=stops(4 * times)),
    "2 tools": lambda times: saying("Hi", tools=tools(2 * times)),
    "An answer of 500 tokens, with a tool": lambda times: saying(
        "Hi", max_tokens=500 * times, tools=tools(1)
    ),
}


async def main() -> None:
    settings = FrontSettings()
    checkpoint = Checkpoint(settings.model)
    preparer, detokenizer = Preparer(checkpoint, settings), Detokenizer(checkpoint)
    memory = QueueLimit("bytes", "", lambda: sys.maxsize)
    words = checkpoint.family.processor.tokenizer.encode(SENTENCE)

    async def cpu_seconds(body: bytes) -> float:
        started = time.process_time()
        _, request = read_chat_request(body, settings)
        # With a new salt, or its pictures' sizes would be remembered.
        request = replace(request, cache_salt=str(started))
        prepared = await preparer.prepare(request, checkpoint.context_tokens, Reservation(memory))
        sampling, stops = prepared.samplings[0], request.stop_strings
        text: TextDecoder = detokenizer.stream()
        if prepared.parsing:
            text = AnswerParser(prepared.parsing, detokenizer, detokenizer.stream, lambda: None)
        checks = AnswerChecks("", {}, settings)
        answer = AnswerStream(0, sampling, stops, detokenizer, text, lambda response: None, checks)
        for index in range(request.sampling.max_tokens):
            answer.extend([pb.Token(id=words[index % len(words)], index=index)])
        return time.process_time() - started

    print("| Usual size | CPU ms | At ten times | Growth |\n|---|---|---|---|")
    for name, make in INPUTS.items():
        medians = []
        for body in (json.dumps(make(times)).encode() for times in (1, 10)):
            medians.append(statistics.median([await cpu_seconds(body) for _ in range(ROUNDS)]))
        usual, large = medians
        print(f"| {name} | {usual * 1000:.1f} | {large * 1000:.1f} | {large / usual:.1f}x |")


if __name__ == "__main__":
    asyncio.run(main())
