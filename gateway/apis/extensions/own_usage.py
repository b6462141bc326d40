"""GET /v1/usage"""

import time
from collections import Counter

from fastapi import Request
from sqlalchemy import Connection

from gateway.accounts.ledger import periods
from gateway.accounts.reports import COUNTS, Report, totals
from gateway.http.api import context_of
from gateway.http.routing import (
    CurrentAccount,
    CurrentStore,
    Router,
)
from gateway.store.tables import DAY
from schemas.openai.usage import OwnUsage, Remaining

router = Router("any key")


@router.get("/v1/usage")
async def own_usage(request: Request, account: CurrentAccount, store: CurrentStore) -> OwnUsage:
    """What the calling key has used, and what is left of its limits. It counts against none."""
    usage = await store.read(_by_period, account.key.id)
    key, resets_at = account.key, account.budget_resets_at
    remaining = Remaining(
        rpm=key.rpm and max(0, key.rpm - account.requests.used),
        tpm=key.tpm and max(0, key.tpm - account.tokens.used),
        concurrency=key.concurrency and max(0, key.concurrency - account.running),
        budget=account.budget_left,
        budget_resets_at=int(resets_at.timestamp()) if resets_at and key.budget else None,
    )
    fields = {"key": key, "usage": usage, "remaining": remaining}
    return OwnUsage.model_validate(fields | {"is_admin": context_of(request.scope).is_admin})


def _by_period(connection: Connection, key_id: str) -> dict[str, Counter[str]]:
    now = int(time.time())
    sums = {period: Counter[str]() for period in periods(now)}
    report = Report(0, (now // DAY + 1) * DAY, DAY, filters={"key_id": [key_id]})
    for row in totals(connection, report):
        for period, name in periods(row["bucket"]).items():
            if name == periods(now)[period]:
                sums[period].update({count: row[count] for count in COUNTS})
    return sums
