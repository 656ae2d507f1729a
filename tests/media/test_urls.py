"""Images by URL. Every server is a mock on loopback, and no name is really looked up."""

import asyncio
import gzip
import ssl
import zlib
from contextlib import asynccontextmanager, suppress
from ipaddress import ip_address
from types import SimpleNamespace

import pytest
import trustme

from tests.support.pictures import photo, saved
from tests.support.stack import refused, running_stack
from triptych import TriptychError
from triptych import v1 as pb
from triptych.errors import InvalidRequest, Unavailable
from triptych.media import fetch
from triptych.media.sources import file_bytes
from triptych.settings import MediaSettings

ALLOWED, FORBIDDEN = "127.0.0.2", "127.0.0.3"
NAMES = {"photos.test": [ALLOWED], "inside.test": [FORBIDDEN], "both.test": [ALLOWED, FORBIDDEN]}
PICTURE = saved(photo())
SETTINGS = MediaSettings(allowed_media_hosts=[ALLOWED], max_image_bytes=100_000)
ODD_ANSWERS = {
    "/gzip": (200, gzip.compress(PICTURE), "Content-Encoding: gzip"),
    "/deflate": (200, zlib.compress(PICTURE), "Content-Encoding: deflate"),
    "/bucket": (200, gzip.compress(PICTURE), "Content-Encoding: gzip, aws-chunked"),
    "/charset": (200, PICTURE, "Content-Encoding: UTF-8"),
    "/html": (200, PICTURE, "Content-Type: text/html"),
    "/busy": (503, b""),
    "/limited": (429, b""),
    "/proxied": (203, PICTURE),
    "/bomb": (200, gzip.compress(bytes(10**7)), "Content-Encoding: gzip"),
    "/twice": (200, gzip.compress(gzip.compress(PICTURE)), "Content-Encoding: gzip, gzip"),
    "/not-gzip": (200, PICTURE, "Content-Encoding: gzip"),
}


@pytest.fixture(autouse=True)
def resolver(monkeypatch):
    def resolve(host):
        if host in NAMES or host in (ALLOWED, FORBIDDEN):
            return NAMES.get(host, [host])
        raise OSError("no such name")

    monkeypatch.setattr(fetch, "resolve", resolve)


async def respond(request, writer):
    def head(status, *lines):
        writer.write("\r\n".join([f"HTTP/1.1 {status} X", *lines, "", ""]).encode())

    def whole(status, content, *lines):
        head(status, f"Content-Length: {len(content)}", *lines)
        writer.write(content)

    path = request.split()[1]
    if path in ODD_ANSWERS:
        whole(*ODD_ANSWERS[path])
    elif path == "/members":
        visit = "cookie: visit=1" in request.lower()
        whole(200, PICTURE) if visit else whole(
            302, b"", "Set-Cookie: visit=1", "Location: /members"
        )
    elif path.startswith("/to?"):
        head(302, f"Location: {path[4:]}", "Content-Length: 0")
    elif path == "/loop":
        head(307, "Location: /loop", "Content-Length: 0")
    elif path in ("/endless", "/slow"):
        head(200)
        while True:
            writer.write(bytes(1 if path == "/slow" else 65536))
            await writer.drain()
            await asyncio.sleep(0.01)
    else:
        length = {"/huge": 10**12, "/short": len(PICTURE) + 1}.get(path, len(PICTURE))
        head(404 if "missing" in path else 200, f"Content-Length: {length}")
        writer.write(PICTURE)


@asynccontextmanager
async def mock(host, tls=None):
    seen = SimpleNamespace(connections=0, heads=[])

    async def handle(reader, writer):
        seen.connections += 1
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            seen.heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
            await respond(seen.heads[-1], writer)
        writer.close()

    async with await asyncio.start_server(handle, host, 0, ssl=tls) as server:
        seen.port = server.sockets[0].getsockname()[1]
        yield seen


@pytest.fixture
async def site():
    async with mock(ALLOWED) as seen:
        seen.url = f"http://photos.test:{seen.port}"
        yield seen


def get(url, settings=SETTINGS):
    return file_bytes(pb.Image(url=url), settings)


async def test_urls_work_on_both_fronts_and_on_the_encoder(stack, site):
    url, greedy = f"{site.url}/to?/cat", {"temperature": 0, "max_tokens": 8}
    with pytest.raises(TriptychError, match="--allowed-media-hosts"):
        await stack.client.generate("Hi", images=[url])
    with refused("INVALID_ARGUMENT", "--allowed-media-hosts"):
        await stack.stub("encoder").Encode(pb.EncodeRequest(images=[pb.Image(url=url)]))
    assert site.connections == 0

    expected = await stack.client.generate("Hi", images=[PICTURE], **greedy)
    async with running_stack(stack.model, allowed_media_hosts=["photos.test"]) as allowing:
        assert (await allowing.client.generate("Hi", images=[url], **greedy)).text == expected.text
        assert site.connections == 2  # the encoder got the bytes that the gateway measured
        content = [{"type": "image_url", "image_url": {"url": url}}, "Hi"]
        request = {"messages": [{"role": "user", "content": content}]} | greedy
        response = await allowing.http.post("/v1/chat/completions", json=request)
        assert response.json()["choices"][0]["message"]["content"] == expected.text
        exported = await allowing.stub("encoder").Export(pb.ExportRequest(image={"url": url}))
        assert exported.safetensors[-999:] == (await stack.client.embed(PICTURE))[-999:]


@pytest.mark.parametrize(
    "host", [FORBIDDEN, "inside.test", "both.test", f"photos.test@{FORBIDDEN}"]
)
async def test_a_forbidden_host_sees_no_connection_at_any_hop(site, host):
    async with mock(FORBIDDEN) as inside:
        for prefix in ("", f"{site.url}/to?"):
            with pytest.raises(InvalidRequest, match="is not public"):
                await get(f"{prefix}http://{host}:{inside.port}/cat")
    assert (site.connections, inside.connections) == (1, 0)


@pytest.mark.parametrize(
    "path",
    [
        *["/gzip", "/deflate", "/bucket", "/charset", "/html", "/proxied", "/members"],
        *["/a cät|1.png#top", "/to?/a\tcat\n.png"],
        pytest.param("/to?" * 12 + "/cat", id="12 redirects"),
    ],
)
async def test_a_url_that_a_browser_shows_is_read(site, path):
    assert await get(site.url + path) == PICTURE


@pytest.mark.parametrize(("encoding", "module"), [("br", "brotli"), ("zstd", "backports.zstd")])
async def test_newer_compressions(site, monkeypatch, encoding, module):
    content = pytest.importorskip(module).compress(PICTURE)
    monkeypatch.setitem(ODD_ANSWERS, "/packed", (200, content, f"Content-Encoding: {encoding}"))
    assert await get(f"{site.url}/packed") == PICTURE


async def test_a_cookie_goes_only_to_the_name_that_set_it(site, monkeypatch):
    monkeypatch.setitem(NAMES, "other.test", [ALLOWED])
    elsewhere = f"Location: http://other.test:{site.port}/cat"
    monkeypatch.setitem(ODD_ANSWERS, "/away", (302, b"", "Set-Cookie: visit=1", elsewhere))
    assert await get(f"{site.url}/away") == PICTURE
    assert "cookie" not in site.heads[1].lower()


async def test_the_connection_goes_to_the_address_that_was_checked(site, monkeypatch):
    answers = iter([[ALLOWED], [FORBIDDEN]])
    monkeypatch.setattr(fetch, "resolve", lambda host: next(answers))
    assert await get(f"{site.url}/cat") == PICTURE
    assert f"host: photos.test:{site.port}\r\n" in site.heads[0].lower()
    assert next(answers) == [FORBIDDEN]


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/endless", "--max-image-bytes"),
        ("/huge", "--max-image-bytes"),
        ("/bomb", "--max-image-bytes"),
        ("/twice", "compressed more than once"),
        ("/not-gzip", "cannot be fetched"),
        ("/loop", "--max-redirects"),
        ("/short", "cannot be fetched"),
        ("/missing?secret", "answered with status 404$"),
        ("/to?file:///cat", "not a valid http"),
        ("/to?http://nowhere.test/", "cannot be found"),
        ("999999/", "valid"),
    ],
)
async def test_a_bad_url_is_named(site, path, cause):
    with pytest.raises(InvalidRequest, match=cause):
        await get(site.url + path, SETTINGS)


@pytest.mark.parametrize(
    ("path", "cause"),
    [("/slow", "--fetch-timeout-seconds"), ("/busy", "status 503"), ("/limited", "status 429")],
)
async def test_a_fetch_that_may_succeed_later_is_no_bad_request(site, path, cause):
    settings = SETTINGS.model_copy(update={"fetch_timeout_seconds": 0.3 if path == "/slow" else 20})
    with pytest.raises(Unavailable, match=cause):
        await get(site.url + path, settings)


async def test_https_checks_the_certificate_against_the_name(monkeypatch):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    serving = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("photos.test").configure_cert(serving)
    authority.configure_trust(trusting)
    monkeypatch.setattr(fetch, "_trusted_authorities", lambda: trusting)
    async with mock(ALLOWED, serving) as site:
        assert await get(f"https://photos.test:{site.port}/cat") == PICTURE
        with pytest.raises(InvalidRequest, match="CERTIFICATE_VERIFY_FAILED"):
            await get(f"https://{ALLOWED}:{site.port}/cat")


def test_which_addresses_are_public():
    """Only classifies: nothing is contacted."""
    private = "127.9.9.9 10.1.2.3 172.16.0.1 192.168.0.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1"
    private += " ::1 :: fe80::1 fd00::1 ff02::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1:: ::a00:1"
    assert not [each for each in private.split() if fetch.is_public(ip_address(each))]
    public = ["11.1.2.3", "2a00::1", "::ffff:11.1.2.3", "64:ff9b::b01:203"]
    assert all(fetch.is_public(ip_address(each)) for each in public)


async def test_files_only_under_the_allowed_path(tmp_path):
    inside, outside = tmp_path / "photos", tmp_path / "photos-private"
    for folder in (inside, outside):
        folder.mkdir()
        (folder / "a cat.png").write_bytes(PICTURE)
    (inside / "out").symlink_to(outside)
    (inside / "loop").symlink_to("loop")
    (tmp_path / "link").symlink_to(inside)
    settings = MediaSettings(allowed_media_path=tmp_path / "link")
    assert await get((inside / "a cat.png").as_uri(), settings) == PICTURE
    for name in ("../photos-private/a cat.png", "out/a cat.png", "%2e%2e/photos-private/a cat.png"):
        with pytest.raises(InvalidRequest, match="--allowed-media-path"):
            await get(f"{inside.as_uri()}/{name}", settings)
    for name, given in [
        ("loop", settings),
        ("%00", settings),
        ("", settings),
        ("a cat.png", SETTINGS),
    ]:
        with pytest.raises(InvalidRequest, match="--allowed-media-path"):
            await get(f"{inside.as_uri()}/{name}", given)


@pytest.mark.parametrize("domains", ["photos.test", "*.TEST.", "a.example, photos.test"])
async def test_only_the_allowed_domains_are_fetched_at_any_hop(site, domains):
    settings = MediaSettings(allowed_media_hosts=[ALLOWED], allowed_media_domains=domains)
    assert await get(f"{site.url}/cat", settings) == PICTURE
    for prefix in ("", f"{site.url}/to?"):
        with pytest.raises(InvalidRequest, match="not in --allowed-media-domains"):
            await get(f"{prefix}http://{ALLOWED}:{site.port}/cat", settings)
    assert site.connections == 2


async def test_with_no_domain_allowed_nothing_is_fetched(site):
    settings = MediaSettings(allowed_media_hosts=[ALLOWED], allowed_media_domains="none")
    with pytest.raises(InvalidRequest, match="fetches no URL"):
        await get(f"{site.url}/cat", settings)
    assert site.connections == 0
