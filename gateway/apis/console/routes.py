"""GET / and the files that it loads. They hold no data, and need no key."""

from fastapi import HTTPException, Request
from fastapi.responses import PlainTextResponse, Response

from gateway.apis.console.files import FILES, content_of
from gateway.http.routing import Router

# Trusted Types make the browser itself refuse any string that a script would use as markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; media-src blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
    "Vary": "Accept",
}
# The system's own table may be wrong about scripts, which a browser then refuses.
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}

router = Router("any key")


@router.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
def front_page(request: Request) -> Response:
    """For browsers. Programs written for Ollama compare what they get here with its own words."""
    if "text/html" in request.headers.get("accept", ""):
        return console_file(request)
    return PlainTextResponse("Ollama is running", headers=_HEADERS)


@router.get("/console/{name:path}", include_in_schema=False)
def console_file(request: Request) -> Response:
    if (path := FILES.get(request.scope["path"])) is None:
        raise HTTPException(404)
    return Response(content_of(path), headers=_HEADERS, media_type=_TYPES[path.suffix])
