"""/v1/files"""

from functools import partial
from typing import Annotated, get_args

from fastapi import Query, Request, Response
from fastapi.responses import StreamingResponse
from starlette.datastructures import FormData, UploadFile

from gateway.errors import GatewayError, validated
from gateway.http.bodies import too_large
from gateway.http.forms import read_form
from gateway.http.routing import (
    CurrentAccount,
    CurrentAccounts,
    CurrentSettings,
    CurrentStore,
    Router,
)
from gateway.settings import ServerSettings
from gateway.store import files
from gateway.store.threaded import ThreadedStore
from schemas.common import Deleted, Page
from schemas.openai.batches import File, FileQuery, Purpose, Upload

_LONGEST_NAME = 255
_FORM = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {
        "file": {"type": "string", "format": "binary"},
        "purpose": {"enum": get_args(Purpose)},
    },
}

router = Router("any key")


@router.post(
    "/v1/files",
    openapi_extra={"requestBody": {"content": {"multipart/form-data": {"schema": _FORM}}}},
)
async def upload_file(
    request: Request, account: CurrentAccount, accounts: CurrentAccounts, settings: CurrentSettings
) -> File:
    most = settings.max_file_mb
    async with accounts.admitted(account):
        with account.uploading() as hold:
            form = await read_form(request, most * 2**20, too_large(most, "max_file_mb"), hold)
            try:
                return await _save(accounts.store, account.key.id, form, settings)
            finally:
                await form.close()


@router.get("/v1/files")
async def list_files(
    page: Annotated[FileQuery, Query()], account: CurrentAccount, store: CurrentStore
) -> Page[File]:
    return await store.read(files.listed, account.key.id, page)


@router.get("/v1/files/{file_id}")
async def retrieve_file(file_id: str, account: CurrentAccount, store: CurrentStore) -> File:
    return await store.read(files.find, account.key.id, file_id)


@router.get("/v1/files/{file_id}/content", response_class=Response)
async def download_file(file_id: str, account: CurrentAccount, store: CurrentStore) -> Response:
    file = await retrieve_file(file_id, account, store)
    # A browser must not show a caller's file as a page of this origin.
    headers = {"Content-Length": str(file.bytes), "X-Content-Type-Options": "nosniff"}
    parts = files.read(store.database, file)
    return StreamingResponse(parts, 200, headers, "application/octet-stream")


@router.delete("/v1/files/{file_id}")
async def delete_file(file_id: str, account: CurrentAccount, store: CurrentStore) -> Deleted:
    await store.write(files.hide, account.key.id, file_id)
    await store.sweep(files.remove_some_expired)
    return Deleted(id=file_id, object="file")


async def _save(
    store: ThreadedStore, key_id: str, form: FormData, settings: ServerSettings
) -> File:
    if not isinstance(upload := form.get("file"), UploadFile):
        raise GatewayError("Send a multipart form with a `file` and a `purpose`.", param="file")
    asked, most = _fields(form), settings.storage_bytes
    seconds = asked.expires_after.seconds if asked.expires_after else settings.retention_seconds
    await store.read(files.check_room, key_id, upload.size or 0, most)
    name, data = upload.filename or "", iter(partial(upload.file.read, files.PART_BYTES), b"")
    file = await store.in_steps(
        files.write_hidden, key_id, name[:_LONGEST_NAME], asked.purpose, data, most
    )
    return await store.write(files.publish, file, seconds)


def _fields(form: FormData) -> Upload:
    seconds = form.get("expires_after[seconds]")
    fields = {"purpose": form.get("purpose"), "expires_after": seconds and {"seconds": seconds}}
    return validated(Upload, fields)
