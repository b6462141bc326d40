"""/v1/batches"""

from typing import Annotated

from fastapi import Query, Request

from gateway.batches import records
from gateway.http.routing import (
    CurrentAccount,
    CurrentAccounts,
    CurrentSettings,
    CurrentStore,
    Router,
)
from schemas.common import Page, PageQuery
from schemas.openai.batches import Batch, NewBatch

router = Router("any key")


@router.post("/v1/batches")
async def create_batch(
    body: NewBatch,
    account: CurrentAccount,
    accounts: CurrentAccounts,
    settings: CurrentSettings,
    request: Request,
) -> Batch:
    async with accounts.admitted(account):
        new, most = records.new_batch(body), settings.storage_bytes
        batch = await accounts.store.write(records.create, account.key.id, new, most)
    request.app.state.batches.wake()
    return batch


@router.get("/v1/batches")
async def list_batches(
    page: Annotated[PageQuery, Query()], account: CurrentAccount, store: CurrentStore
) -> Page[Batch]:
    return await store.read(records.listed, account.key.id, page)


@router.get("/v1/batches/{batch_id}")
async def retrieve_batch(batch_id: str, account: CurrentAccount, store: CurrentStore) -> Batch:
    return await store.read(records.find, account.key.id, batch_id)


@router.post("/v1/batches/{batch_id}/cancel")
async def cancel_batch(
    batch_id: str, account: CurrentAccount, store: CurrentStore, request: Request
) -> Batch:
    """The lines that have finished are in its output, and the rest in its error file."""
    batch = await store.write(records.cancel, account.key.id, batch_id)
    request.app.state.batches.wake()
    return batch
