"""Decides who may call the HTTP API: by its key, and by where a browser says that it comes from.

A browser lets any page send requests to any address, the user's own machine included.
"""

import re
import socket

from fastapi import HTTPException, Request

from triptych.errors import Unauthenticated
from triptych.rpc.addresses import matches_host
from triptych.settings import FrontSettings
from triptych.telemetry.requests import current_request
from triptych_gateway.callers.keys import CallerKeys

IPV4 = re.compile(r"[0-9.]+")
PRIVATE_DOMAINS = ["*.localhost", "*.local", "*.internal"]  # which nobody can register
# Our page sends this. Another origin's could do so only after a preflight, which would fail.
PAGE_HEADER = "x-triptych-page"


class HttpAccess:
    """The checks that come before a route."""

    def __init__(self, settings: FrontSettings, keys: CallerKeys) -> None:
        self._keys = keys
        self._origins = settings.allowed_origins
        # A stranger's page gains nothing from reaching a gateway whose key it lacks.
        hosts = settings.allowed_hosts or ([] if keys.is_open else ["*"])
        self._hosts = [*hosts, *PRIVATE_DOMAINS, socket.gethostname().lower(), settings.host]

    async def check_host(self, request: Request) -> None:
        """A page that points its own domain at our address would count as our own origin."""
        name = request.headers.get("host", "").partition(":")[0]  # of an IPv6 address, a stub
        is_domain = "." in name and not IPV4.fullmatch(name)
        if is_domain and not matches_host(name, self._hosts):
            raise HTTPException(403, f"the host {name[:100]!r} is not in --allowed-hosts")

    async def check_caller(self, request: Request) -> None:
        if (origin := request.headers.get("origin")) and not self._allows(origin, request):
            raise HTTPException(403, f"the origin {origin[:100]!r} is not in --allowed-origins")
        # Anthropic's clients may send both headers, with a placeholder in one.
        bearer = request.headers.get("authorization")
        x_api_key = f"Bearer {request.headers.get('x-api-key', '')}"
        names = map(self._keys.identify, (bearer, x_api_key))
        current_request().caller_name = next((each for each in names if each is not None), None)
        if current_request().caller_name is None:
            raise Unauthenticated(
                "send the server's --api-key as `Authorization: Bearer ...` or `x-api-key: ...`"
            )

    async def check_admin(self, request: Request) -> None:
        await self.check_caller(request)
        self._keys.check_admin()

    def _allows(self, origin: str, request: Request) -> bool:
        headers = request.headers
        if origin in self._origins or "*" in self._origins or PAGE_HEADER in headers:
            return True
        # A proxy may rewrite Host, so the browser's word is better. It gives none over plain HTTP.
        if site := headers.get("sec-fetch-site"):
            return site == "same-origin"
        return origin.partition("://")[2] == headers.get("host")
