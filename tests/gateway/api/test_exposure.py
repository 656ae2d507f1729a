"""Who can get in when nothing was configured: other sites' pages, and the network."""

import re
import stat
from contextlib import AsyncExitStack

import pytest
from typer.testing import CliRunner

from tests.support.stack import WORKERS, eventually, refused, running_stack, serve
from triptych import AsyncClient, TriptychError
from triptych import v1 as pb
from triptych.errors import StartupError
from triptych.rpc.calls import open_channel
from triptych.rpc.credentials import with_api_key
from triptych.settings import GatewaySettings
from triptych_cli.main import app
from triptych_cli.supervisor import Supervisor, UpSettings

HELLO = '{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}'
POSTS = ["/v1/chat/completions", "/v1/messages", "/tokenize", "/cache/clear"]


def beside(stack, **options):
    return running_stack(stack.model, {role: getattr(stack, role) for role in WORKERS}, **options)


@pytest.mark.parametrize("path", POSTS)
@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://other.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "https://other.example", "sec-fetch-site": "cross-site"},
        {"origin": "http://127.0.0.1:1", "sec-fetch-site": "same-site"},
    ],
)
async def test_another_origins_page_cannot_post(stack, path, headers):
    headers = headers | {"content-type": "text/plain"}
    response = await stack.http.post(path, content=HELLO, headers=headers)
    assert (response.status_code, "--allowed-origins" in response.text) == (403, True)


async def test_our_own_origin_can_even_through_a_proxy(stack):
    public = {"origin": "https://chat.example"}
    for headers in [
        {},
        {"origin": stack.gateway.url},
        public | {"sec-fetch-site": "same-origin"},
        public | {"x-triptych-page": "1"},
    ]:
        assert (await stack.http.post(POSTS[0], content=HELLO, headers=headers)).is_success


@pytest.mark.parametrize("path", ["/status", "/metrics", "/health", "/"])
async def test_a_domain_that_points_at_us_is_refused(stack, path):
    for host in ("other.example", "localhost.other.example:8000", "127.0.0.1.other.example", "a."):
        response = await stack.http.get(path, headers={"host": host})
        assert (response.status_code, "--allowed-hosts" in response.text) == (403, True)
    for host in ("localhost:1", "[::1]:8000", "10.0.0.7", "gateway:8000", "host.docker.internal"):
        assert (await stack.http.get(path, headers={"host": host})).is_success


@pytest.mark.parametrize(
    ("options", "statuses"),
    [
        ({"allowed_hosts": "Chat.Example,*.b\u00fccher.example"}, [200, 200, 403]),
        ({"allowed_hosts": "*"}, [200, 200, 200]),
        ({"api_key": "front"}, [200, 200, 200]),
        ({"api_key": "front", "allowed_hosts": "chat.example"}, [200, 403, 403]),
    ],
)
async def test_hosts_can_be_allowed(stack, options, statuses):
    hosts = ["chat.example:443", "a.xn--bcher-kva.example", "other.example"]
    async with beside(stack, **options) as ours:
        responses = [await ours.http.get("/", headers={"host": host}) for host in hosts]
    assert [each.status_code for each in responses] == statuses


@pytest.mark.parametrize("host", ["https://chat.example", "chat.example:8000", "chat*.example"])
def test_a_host_that_could_never_match_is_refused(host):
    result = CliRunner().invoke(app, ["gateway", "--allowed-hosts", host], env={"COLUMNS": "200"})
    assert "is not a host name" in result.output


async def test_a_published_gateway_makes_up_a_key_and_keeps_it(stack, tmp_path, capsys):
    options = {f"{role}_addresses": [getattr(stack, role).server.address] for role in WORKERS}
    options |= {"published_host": "0.0.0.0", "secrets_folder": tmp_path}
    keys = set()
    for _ in range(2):
        async with serve("gateway", stack.model, **options) as gateway:
            keys.add(key := re.search(r"API key: (\w{32})", capsys.readouterr().err)[1])
            async with AsyncClient(gateway.server.address) as client:
                with pytest.raises(TriptychError, match="--api-key"):
                    await client.status()
            await eventually(lambda: not gateway.fleet.problem())
            async with AsyncClient(gateway.server.address, api_key=key) as client:
                assert (await client.generate("Hi", max_tokens=1)).token_ids
    assert len(keys) == 1
    assert stat.S_IMODE((tmp_path / "api-key").stat().st_mode) == 0o600


def test_up_makes_up_a_key_and_a_token_unless_told_not_to(tmp_path):
    def secrets(**options):
        with Supervisor(UpSettings(secrets_folder=tmp_path, **options)) as stack:
            return bool(stack.made_up_key), bool(stack._settings.worker_token)

    assert secrets(host="0.0.0.0") == secrets(host="::") == (True, True)
    assert secrets(host="0.0.0.0", api_key="mine") == (False, True)
    assert secrets() == secrets(host="0.0.0.0", no_api_key=True) == (False, False)


def test_a_key_that_cannot_be_kept_or_is_unwanted_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="another --secrets-folder, or --no-api-key"):
        with_api_key(GatewaySettings(secrets_folder=tmp_path / "file"), "0.0.0.0")
    with pytest.raises(StartupError, match="contradicts"):
        with_api_key(GatewaySettings(api_key="mine", no_api_key=True), "0.0.0.0")


async def test_workers_beyond_loopback_share_a_made_up_token(tiny, tmp_path, monkeypatch):
    """They only take themselves to be there. The compose tests run it on a real network."""
    for module in ("triptych.workers.worker", "triptych_gateway.service"):
        monkeypatch.setattr(f"{module}.is_loopback", lambda host: False)
    async with AsyncExitStack() as held:
        ours = running_stack(tiny("llava"), topology="epd", secrets_folder=tmp_path)
        stack = await held.enter_async_context(ours)
        assert (await stack.client.generate("Hi", max_tokens=2)).token_ids
        with refused("UNAUTHENTICATED", "--worker-token"):
            await stack.stub("decode", "Worker").Describe(pb.DescribeRequest())
        opened = await held.enter_async_context(serve("decode", stack.model, no_worker_token=True))
        channel = await held.enter_async_context(open_channel(opened.server.address))
        assert (await pb.WorkerServiceStub(channel).Describe(pb.DescribeRequest())).worker.pid
