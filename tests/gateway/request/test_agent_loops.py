"""What an agent's long conversation costs, and what a lost worker does to its calls."""

import asyncio
import re
import subprocess
import sys
from functools import partial

import pytest

from tests.support.builders.scripted import scripted_stack, with_context
from tests.support.pictures import photo
from tests.support.processes import ROOT
from tests.support.stack import busy_one, crash, fleet, running_stack
from triptych import message, tool, tool_result
from triptych.client import Answer


@pytest.mark.parametrize("call_format", ["json", "xml", "none"])
async def test_each_step_of_a_screenshot_loop_does_only_its_own_work(tiny, tmp_path, call_format):
    start, end = "<tool_call>", "</tool_call>"
    thinks_not = {"enable_thinking": False}
    async with scripted_stack(with_context(tiny, tmp_path), tmp_path, call_format) as stack:
        stack.say(start, '\n{"name": "look", "arguments": {}}\n', end)
        conversation, earlier_tokens = [message("user", "Find the cat.")], 0
        for step in range(20):
            answer = await stack.client.generate(
                conversation, tools=[tool("look")], chat_template_kwargs=thinks_not
            )
            assert stack.encoder.describe().load.tiles_encoded == step
            # The cache ends at a block, and before the tokens that opened the last answer.
            assert answer.usage.cached_tokens >= earlier_tokens - 32
            earlier_tokens = answer.usage.prompt_tokens
            screenshot = photo(size=(60 + step, 60))
            result = tool_result(answer.tool_calls[0], "", [screenshot], detail="low")
            conversation += [answer.to_message(), result]


async def test_a_failover_in_the_middle_of_a_forced_call_gives_the_same_call(tiny, tmp_path):
    numbers = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 40, "maxItems": 40}
    tools = [
        tool(
            "f",
            parameters={
                "properties": {"a": numbers},
                "required": ["a"],
                "additionalProperties": False,
            },
        )
    ]
    options = {"tools": tools, "tool_choice": tools[0], "seed": 3}
    async with scripted_stack(tiny, tmp_path, "xml", partial(fleet, counts=[1, 1, 2])) as ours:
        ours.say("Hm, 猫.</think>")
        expected = await ours.client.generate("Hi", **options)
        stream, responses = ours.client.stream("Hi", **options), []
        while sum(len(each.tokens) for each in responses) < 50:
            responses.append(await anext(stream))
        await crash(await busy_one(ours.decode))
        answer = Answer.join(responses + [response async for response in stream])
    assert answer.tool_calls[0].arguments == expected.tool_calls[0].arguments
    assert (answer.reasoning, len(answer.tool_calls)) == ("Hm, 猫.", 1)


async def test_the_screenshot_example(tiny, tmp_path):
    async with running_stack(with_context(tiny, tmp_path)("smolvlm")) as stack:
        command = [
            sys.executable,
            ROOT / "examples/screenshot_loop.py",
            stack.gateway.server.address,
        ]
        printed = await asyncio.to_thread(subprocess.check_output, command, text=True)
    cached = [int(each) for each in re.findall(r"click \w+; (\d+) of", printed)]
    assert cached == sorted(set(cached))
    assert len(cached) == 4
