"""/v1/batches"""

from typing import Annotated

from fastapi import Query, Request

from gateway.batches import records
from gateway.http.routing import new_router
from gateway.inference.attempt import CurrentCall
from schemas.common import Page, PageQuery
from schemas.openai.batches import Batch, NewBatch

router = new_router("any key")


@router.post("/v1/batches")
async def create_batch(body: NewBatch, call: CurrentCall, request: Request) -> Batch:
    call.account.check_funds()
    batch = await call.accounts.write(records.create, call.account.key.id, records.new_batch(body))
    request.app.state.batches.wake()
    return batch


@router.get("/v1/batches")
async def list_batches(page: Annotated[PageQuery, Query()], call: CurrentCall) -> Page[Batch]:
    return await call.accounts.read(records.listed, call.account.key.id, page)


@router.get("/v1/batches/{batch_id}")
async def retrieve_batch(batch_id: str, call: CurrentCall) -> Batch:
    return await call.accounts.read(records.find, call.account.key.id, batch_id)


@router.post("/v1/batches/{batch_id}/cancel")
async def cancel_batch(batch_id: str, call: CurrentCall, request: Request) -> Batch:
    """The lines that have finished are in its output, and the rest in its error file."""
    batch = await call.accounts.write(records.cancel, call.account.key.id, batch_id)
    request.app.state.batches.wake()
    return batch
