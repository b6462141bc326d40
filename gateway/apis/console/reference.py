"""GET /docs and /redoc: the OpenAPI document as pages, with scripts that this server holds."""

from importlib.resources import files

from fastapi import HTTPException, Response
from fastapi.openapi.docs import get_redoc_html, get_swagger_ui_html
from fastapi.responses import FileResponse

from gateway.http.routing import Router

_SCRIPTS = ("swagger-ui-bundle.js", "swagger-ui.css", "redoc.standalone.js")
# They describe the software, and hold nothing of this server's.
PATHS = frozenset({"/docs", "/redoc", "/openapi.json", *(f"/docs/{name}" for name in _SCRIPTS)})
_POLICY = "default-src 'self' 'unsafe-inline' data: blob:; frame-ancestors 'none'"

router = Router("any key")


@router.api_route("/docs", methods=["GET", "HEAD"], include_in_schema=False)
async def swagger_page() -> Response:
    page = get_swagger_ui_html(
        openapi_url="openapi.json",
        title="Hearthgate's API",
        swagger_js_url="docs/swagger-ui-bundle.js",
        swagger_css_url="docs/swagger-ui.css",
        swagger_favicon_url="console/icon.svg",
    )
    return _confined(page)


@router.api_route("/redoc", methods=["GET", "HEAD"], include_in_schema=False)
async def redoc_page() -> Response:
    page = get_redoc_html(
        openapi_url="openapi.json",
        title="Hearthgate's API",
        redoc_js_url="docs/redoc.standalone.js",
        redoc_favicon_url="console/icon.svg",
        with_google_fonts=False,
    )
    return _confined(page)


@router.get("/docs/{name}", include_in_schema=False)
def page_script(name: str) -> Response:
    if name not in _SCRIPTS:
        raise HTTPException(404)
    return FileResponse(str(files("fastapi_offline") / "static" / name))


def _confined(page: Response) -> Response:
    page.headers["Content-Security-Policy"] = _POLICY
    return page
