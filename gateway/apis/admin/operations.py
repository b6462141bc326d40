"""GET /health, GET /metrics and GET /admin/requests"""

import asyncio

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest

from gateway.http.routing import CurrentAccounts, CurrentCatalog, Router
from schemas.admin import RecentRequestList
from schemas.openai.models import Health

router = Router()


@router.head("/health", include_in_schema=False)
@router.get("/health", openapi_extra={"security": []})
async def health(catalog: CurrentCatalog, accounts: CurrentAccounts) -> Health:
    """200 only when the server can answer and the ledger can be written. Needs no key."""
    catalog.check_health()
    accounts.ledger.check_writable()
    is_whole = all(state == "ready" for r in catalog.models.values() for state in r.replicas)
    return Health(status="ok" if is_whole else "degraded")


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request, catalog: CurrentCatalog) -> Response:
    """In Prometheus's text format."""
    await asyncio.gather(*(r.served.inspect() for r in catalog.models.values() if r.served))
    text = generate_latest(request.app.state.metrics.registry)
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


@router.get("/admin/requests")
async def list_recent_requests(request: Request) -> RecentRequestList:
    """The last 200 that this gateway has ended, newest first, without the lines of batches."""
    return RecentRequestList(data=list(request.app.state.recent.newest_first))
