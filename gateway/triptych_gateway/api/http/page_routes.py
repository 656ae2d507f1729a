"""Serves the web page's files. They need no key, since it is the page that asks for one."""

from pathlib import Path

from fastapi import APIRouter
from fastapi.responses import Response

from triptych.errors import NotFound

FOLDER = Path(__file__).with_name("page")
# Not from `mimetypes`, which follows the host. A browser runs no module that has the wrong type.
MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' blob:",
    "media-src blob:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # the browser then refuses to turn any text into markup
)
HEADERS = {
    "content-security-policy": "; ".join(POLICY),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",  # or an upgrade could leave a browser with old and new modules
}


def page_routes() -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    files = {
        path.relative_to(FOLDER).as_posix(): (path.read_bytes(), MEDIA_TYPES[path.suffix])
        for path in FOLDER.rglob("*")
        if path.suffix in MEDIA_TYPES
    }

    @routes.get("/")
    async def home() -> Response:
        return await page_file("index.html")

    @routes.get("/page/{name:path}")
    async def page_file(name: str) -> Response:
        if name not in files:
            raise NotFound(f"the page has no file {name[:200]!r}")
        content, media_type = files[name]
        return Response(content, media_type=media_type, headers=HEADERS)

    return routes
