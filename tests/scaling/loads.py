"""Traffic that leans on one stage of a tiny Qwen2.5-VL, and the metric that should say which."""

import asyncio
import secrets
from collections import Counter
from contextlib import asynccontextmanager
from functools import cache

from prometheus_client.parser import text_string_to_metric_families

from tests.support.pictures import photo, saved
from triptych import message


@cache
def heavy_on(stage):
    """The messages, and the tokens of the answer. The tower is tiny, so the pixels must be many."""
    if stage == "encoder":
        return [message("user", "What?", [saved(photo(size=(1600, 1200)), "JPEG")])], 2
    if stage == "prefill":
        return [message("user", "a long text " * 80)], 2
    return [message("user", "Go on.")], 150


async def ask(client, messages, tokens):
    options = {"max_tokens": tokens, "min_tokens": tokens, "temperature": 0}
    return await client.generate(messages, cache_salt=secrets.token_hex(), **options)


@asynccontextmanager
async def under_load(client, request, callers):
    """Yields the list of answers so far. Any request that fails fails the test."""
    answers = []
    has_ended = False

    async def call():
        while not has_ended:
            answers.append(await ask(client, *request))

    async with asyncio.TaskGroup() as tasks:
        for _ in range(callers):
            tasks.create_task(call())
        yield answers
        has_ended = True


async def backlogs(http):
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    [family] = [each for each in families if each.name == "triptych_backlog_seconds"]
    return {sample.labels["stage"]: sample.value for sample in family.samples}


async def assert_backlog_names(stack, stage, callers):
    """Under load, the stage has by far the most on average. Afterwards none has any."""
    totals = Counter()
    async with under_load(stack.client, heavy_on(stage), callers) as answers:
        while len(answers) < callers // 2:
            totals.update(await backlogs(stack.http))
            await asyncio.sleep(0.02)
    [(first, most), (_, second), _] = totals.most_common()
    assert first == stage, totals
    assert most > 2 * second, totals
    await stack.assert_nothing_held()
    assert not any((await backlogs(stack.http)).values())
