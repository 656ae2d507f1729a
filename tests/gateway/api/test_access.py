"""The API key, the workers' token, and TLS."""

import ssl
from contextlib import AsyncExitStack

import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.pictures import photo
from tests.support.reference import reference_for
from tests.support.stack import WORKERS, refused, running_stack, serve, wait_for_workers
from triptych import AsyncClient, Tls, TriptychError, message
from triptych import v1 as pb
from triptych.errors import StartupError

CAT = [message("user", "What?", [photo("chelsea")])]
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}


@pytest.fixture(scope="module")
async def guarded(tiny):
    async with running_stack(tiny("llava"), api_key="front", worker_token="back") as stack:
        yield stack


async def test_with_the_key_everything_works(guarded):
    answer = await guarded.client.generate(CAT, temperature=0, max_tokens=8)
    reference_for(guarded.model).assert_parity(answer, CAT, 8)
    assert await guarded.client.embed(photo())
    assert [link.problem for link in await guarded.client.measure_links()] == ["", ""]
    key = {"authorization": "bearer front"}
    assert (await guarded.http.post("/v1/chat/completions", json=HELLO, headers=key)).is_success
    await guarded.assert_nothing_held()


@pytest.mark.parametrize(
    "header", [None, "Bearer back", "front", "Bearer frontier", b"Bearer \xff"]
)
async def test_http_without_it_serves_only_health_metrics_and_the_page(guarded, header):
    headers = {"authorization": header} if header else {}
    for path in ("/v1/chat/completions", "/embed"):
        response = await guarded.http.post(path, json=HELLO, headers=headers)
        assert (response.status_code, response.json()["error"]["code"]) == (401, "unauthenticated")
    closed = dict.fromkeys(["/status", "/v1/models", "/v1/models/a", "/metrics/targets"], 401)
    for path, status in (closed | dict.fromkeys(["/health", "/metrics", "/"], 200)).items():
        assert (await guarded.http.get(path, headers=headers)).status_code == status


@pytest.mark.parametrize("role", ["gateway", *WORKERS])
async def test_every_grpc_method_is_guarded_but_health(guarded, role):
    flag, wrong = ("--api-key", "back") if role == "gateway" else ("--worker-token", "front")
    names = [role.title()] + ([] if role == "gateway" else ["Transfer", "Worker"])
    pool = pb.Ticket.DESCRIPTOR.file.pool
    for name in names:
        for method in pool.FindServiceByName(f"triptych.v1.{name}Service").methods:
            for metadata in ((), (("authorization", f"Bearer {wrong}"),)):
                request = getattr(pb, method.input_type.name)()
                request = iter(()) if method.client_streaming else request
                call = getattr(guarded.stub(role, name), method.name)(request, metadata=metadata)
                with refused("UNAUTHENTICATED", flag):
                    await (call.read() if method.server_streaming else call)
    health = health_pb2_grpc.HealthStub(guarded.channels[role])
    assert (await health.Check(health_pb2.HealthCheckRequest(service="liveness"))).status == 1


async def test_a_gateway_with_the_wrong_token_says_so(guarded):
    workers = {role: getattr(guarded, role) for role in WORKERS}
    async with running_stack(guarded.model, running=workers, worker_token="other") as stack:
        assert "another --worker-token" in (await stack.client.status()).problem


async def test_mutual_tls_on_every_hop(tiny, certificates):
    model, files = tiny("llava"), certificates
    options = {"tls_cert": files.cert, "tls_key": files.key, "tls_client_ca": files.ca}
    options |= {"worker_ca": files.ca, "worker_tls_name": "triptych.test"}
    async with AsyncExitStack() as held:
        for role in WORKERS:
            worker = await held.enter_async_context(serve(role, model, **options))
            options[f"{role}_addresses"] = [worker.server.address]
        gateway = await held.enter_async_context(serve("gateway", model, **options))
        async with AsyncClient(
            gateway.server.address, tls=Tls(files.ca, files.cert, files.key)
        ) as client:
            await wait_for_workers(client, 3)
            answer = await client.generate(CAT, temperature=0, max_tokens=8)
        reference_for(model).assert_parity(answer, CAT, 8)

        for address in (gateway.server.address, worker.server.address):
            for tls in (None, Tls(files.ca), Tls(files.ca, files.stranger, files.stranger)):
                async with AsyncClient(address, tls=tls) as client:
                    with pytest.raises(TriptychError) as raised:
                        await client.status()
                assert raised.value.code == "UNAVAILABLE"

        async def health(context):
            async with httpx.AsyncClient(verify=context, trust_env=False) as http:
                return await http.get(f"{gateway.url}/health")

        context = ssl.create_default_context(cafile=files.ca)
        with pytest.raises((httpx.TransportError, ssl.SSLError)):
            await health(context)
        context.load_cert_chain(files.cert, files.key)
        assert (await health(context)).status_code == 200


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (lambda files: {"tls_cert": files.cert}, "both --tls-cert and --tls-key"),
        (lambda files: {"tls_cert": files.cert, "tls_key": files.stranger}, "is wrong"),
        (lambda files: {"worker_ca": files.ca.with_name("missing")}, "cannot read"),
        (lambda files: {"api_key": "clé"}, "printable ASCII"),
    ],
)
async def test_wrong_settings_are_refused_at_start(tiny, certificates, options, cause):
    with pytest.raises(StartupError, match=cause):
        await serve("gateway", tiny("llava"), **options(certificates)).__aenter__()
