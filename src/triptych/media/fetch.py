"""Fetches a stranger's URL without letting it reach into the private network."""

import asyncio
import errno
import socket
import ssl
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import httpx2 as httpx  # unlike httpx, it decompresses a bounded piece at a time

from triptych.errors import InvalidRequest, Unavailable
from triptych.media.budgets import IncomingFile
from triptych.rpc.addresses import is_listed, matches_host
from triptych.settings import MediaSettings

# Images are compressed already, but a server that compresses them again is still understood.
HEADERS = {"accept": "image/*, */*", "accept-encoding": "identity", "user-agent": "Triptych"}
COMPRESSIONS = {"gzip", "deflate", "br", "zstd"}
LINE_BREAKS_AND_TABS = str.maketrans("", "", "\r\n\t")  # which browsers drop from a URL
NAT64 = ip_network("64:ff9b::/96")
OWN_TROUBLE = (errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ESTALE)
ROUTABLE_IPV6 = ip_network("2000::/3")

# A look-up cannot be cancelled, and slow ones must not take the threads that other work needs.
_lookups = ThreadPoolExecutor(16, "dns")


async def fetch(url: str, settings: MediaSettings, file: IncomingFile) -> None:
    """Download a URL into `file`, within the limits on time, size and redirects.

    Errors name the host at most, since the rest of a URL may be a secret.
    """
    try:
        async with asyncio.timeout(settings.fetch_timeout_seconds):
            await _follow(httpx.URL(url.translate(LINE_BREAKS_AND_TABS)), settings, file)
    except TimeoutError:
        raise Unavailable(
            f"its URL took more than {settings.fetch_timeout_seconds:g} s (--fetch-timeout-seconds)"
        ) from None
    except (httpx.InvalidURL, ValueError, OverflowError):
        raise InvalidRequest("its URL, or one that it redirects to, is not valid") from None
    except httpx.HTTPError as error:
        reason = error if isinstance(error, httpx.ConnectError) else type(error).__name__
        is_lasting = not isinstance(error, httpx.NetworkError) or _is_certificate_error(error)
        kind = InvalidRequest if is_lasting else Unavailable
        raise kind(f"its URL cannot be fetched: {reason}") from None


def _is_certificate_error(error: BaseException | None) -> bool:
    while error and not isinstance(error, ssl.SSLError):
        error = error.__cause__ or error.__context__
    return error is not None


def resolve(host: str) -> list[str]:
    records = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(record[4][0]) for record in records]


def is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[-4:]) if address in NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(inner)
        if address not in ROUTABLE_IPV6:
            return False
    return address.is_global and not address.is_multicast


async def _follow(url: httpx.URL, settings: MediaSettings, file: IncomingFile) -> None:
    cookies = httpx.Cookies()  # some sites set one and redirect, before they give the image
    for _ in range(settings.max_redirects + 1):
        addresses = await _checked_addresses(url, settings)
        async with _get(url, addresses, cookies) as response:
            if not response.has_redirect_location:
                return await _read_body(url, response, file)
            url = url.join(response.headers["location"])
    raise InvalidRequest(
        f"its URL redirects more than {settings.max_redirects} times (--max-redirects)"
    )


async def _checked_addresses(url: httpx.URL, settings: MediaSettings) -> list[str]:
    """Resolve the URL's host, and refuse it unless every address is public or allowed."""
    port = url.port or 80
    if url.scheme not in ("http", "https") or not url.host or not 0 < port < 65536:
        raise InvalidRequest("its URL, or one that it redirects to, is not a valid http(s) one")
    host = url.raw_host.decode()
    if settings.allowed_media_domains == ["none"]:
        raise InvalidRequest("this server fetches no URL (--allowed-media-domains); send the file")
    if not matches_host(host, settings.allowed_media_domains):
        raise InvalidRequest(f"the host {host[:100]} is not in --allowed-media-domains")
    allowed = settings.allowed_media_hosts
    try:
        addresses = await asyncio.wrap_future(_lookups.submit(resolve, host))
    except OSError as error:
        if error.errno == socket.EAI_AGAIN or error.errno in OWN_TROUBLE:
            raise Unavailable(f"the host {host[:100]} cannot be looked up just now") from None
        raise InvalidRequest(f"the host {host[:100]} cannot be found") from None
    for address in addresses:
        listed = host in allowed or is_listed(address, allowed)
        if not listed and not is_public(ip_address(address)):
            raise InvalidRequest(
                f"the host {host[:100]} is not public, and not in --allowed-media-hosts"
            )
    return addresses


@asynccontextmanager
async def _get(
    url: httpx.URL, addresses: list[str], cookies: httpx.Cookies
) -> AsyncIterator[httpx.Response]:
    """Send a GET to the first of the checked addresses that takes the connection.

    It does not connect by name, because a second look-up might give another address.
    """
    verify = await asyncio.to_thread(_trusted_authorities)
    by_name = httpx.Request("GET", url, headers=HEADERS, cookies=cookies)
    async with httpx.AsyncClient(verify=verify, trust_env=False, timeout=None) as client:
        for tried, address in enumerate(addresses, start=1):
            request = client.build_request(
                "GET",
                url.copy_with(host=address),
                headers=by_name.headers,
                extensions={"sni_hostname": url.raw_host.decode()},
            )
            try:
                response = await client.send(request, stream=True)
                break
            except httpx.ConnectError:
                if tried == len(addresses):
                    raise
        response.request = by_name  # so that its cookies belong to the name, not the address
        cookies.extract_cookies(response)
        yield response


async def _read_body(url: httpx.URL, response: httpx.Response, file: IncomingFile) -> None:
    if not response.is_success:
        may_pass = response.is_server_error or response.status_code in (408, 429)
        kind = Unavailable if may_pass else InvalidRequest
        raise kind(f"{url.host[:100]} answered with status {response.status_code}")
    encodings = response.headers.get_list("content-encoding", split_commas=True)
    # Layers multiply, so a few bytes could keep the event loop busy without giving any image.
    if sum(encoding.lower() in COMPRESSIONS for encoding in encodings) > 1:
        raise InvalidRequest("its URL's content is compressed more than once")
    file.announced_size = int(response.headers.get("content-length", 0))
    async for piece in response.aiter_bytes():
        file.write(piece)
        await asyncio.sleep(0)  # one read from the network can decompress to many pieces


@cache
def _trusted_authorities() -> ssl.SSLContext:
    return httpx.create_ssl_context()  # the system's, or those in SSL_CERT_FILE
