"""The routes behind the page, without a browser."""

import asyncio

import pytest

from tests.support.stack import eventually, paused

CHAT = "/v1/chat/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}], "stream": True, "progress_id": "mine"}


async def stage(stack, progress_id="mine"):
    return (await stack.http.get(f"/progress/{progress_id}")).json()["stage"]


async def test_the_policy_allows_no_inline_code_and_no_other_host(stack):
    policy = (await stack.http.get("/")).headers["content-security-policy"]
    sources = {source for directive in policy.split("; ") for source in directive.split()[1:]}
    assert policy.startswith("default-src 'none'")
    assert sources == {"'none'", "'self'", "blob:", "'script'"}


@pytest.mark.parametrize("name", ["missing.js", "%2e%2e/app.py", "views", ""])
async def test_only_the_pages_files_are_served(stack, name):
    assert (await stack.http.get(f"/page/{name}")).status_code == 404


async def test_the_files_need_no_key_but_progress_and_limits_do(other_gateway):
    async with other_gateway(api_key="secret") as guarded:
        expected = {"/": 200, "/page/main.js": 200, "/progress/mine": 401, "/limits": 401}
        assert {path: (await guarded.http.get(path)).status_code for path in expected} == expected


async def test_a_stage_is_known_only_by_its_id_and_while_its_request_runs(stack):
    with paused(stack.prefill.device.thread):
        both = [asyncio.create_task(stack.http.post(CHAT, json=HI)) for _ in range(2)]
        await eventually(lambda: stack.prefill.describe().load.active_requests == 2)
        assert (await stage(stack), await stage(stack, "other")) == ("prefill", None)
    assert all('finish_reason": "stop' in each.text for each in await asyncio.gather(*both))
    assert await stage(stack) is None


async def test_an_error_before_the_first_token_keeps_its_status(stack):
    assert (await stack.http.post(CHAT, json=HI | {"model": "another"})).status_code == 404
    assert await stage(stack) is None


@pytest.mark.parametrize("progress_id", ["", "a/b", "a" * 65, 7])
async def test_an_id_that_no_path_could_name_is_refused(stack, progress_id):
    response = await stack.http.post(CHAT, json=HI | {"progress_id": progress_id})
    assert (response.status_code, "progress_id" in response.text) == (400, True)
