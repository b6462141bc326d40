"""/v1/files"""

from functools import partial
from typing import Annotated

from fastapi import Query, Request, Response
from fastapi.responses import StreamingResponse
from starlette.datastructures import FormData, UploadFile
from starlette.requests import ClientDisconnect

from gateway.errors import APIError, renaming
from gateway.http.routing import new_router
from gateway.inference.attempt import CurrentCall
from gateway.store import files
from gateway.store.threaded import sweep
from schemas.common import Deleted, Page
from schemas.openai.batches import File, FileQuery, Upload

_LONGEST_NAME = 255
_FORM = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {"file": {"type": "string", "format": "binary"}, "purpose": {"const": "batch"}},
}

router = new_router("any key")


@router.post(
    "/v1/files",
    openapi_extra={"requestBody": {"content": {"multipart/form-data": {"schema": _FORM}}}},
)
async def upload_file(request: Request, call: CurrentCall) -> File:
    accounts, key_id = call.accounts, call.account.key.id
    call.account.check_funds()
    form = await _read_form(request)
    try:
        if not isinstance(upload := form.get("file"), UploadFile):
            raise APIError("Send a multipart form with a `file` and a `purpose`.", param="file")
        seconds = _lifetime(form) or call.settings.retention_seconds
        await accounts.read(files.check_room, key_id, upload.size or 0)
        name, data = upload.filename or "", iter(partial(upload.file.read, files.PART_BYTES), b"")
        hidden = await accounts.in_steps(
            files.write_hidden, key_id, name[:_LONGEST_NAME], "batch", data
        )
    finally:
        await form.close()
    return await accounts.write(files.publish, hidden, seconds)


@router.get("/v1/files")
async def list_files(page: Annotated[FileQuery, Query()], call: CurrentCall) -> Page[File]:
    return await call.accounts.read(files.listed, call.account.key.id, page)


@router.get("/v1/files/{file_id}")
async def retrieve_file(file_id: str, call: CurrentCall) -> File:
    return await call.accounts.read(files.find, call.account.key.id, file_id)


@router.get("/v1/files/{file_id}/content", response_class=Response)
async def download_file(file_id: str, call: CurrentCall) -> Response:
    file = await retrieve_file(file_id, call)
    # A browser must not show a caller's file as a page of this origin.
    headers = {"Content-Length": str(file.bytes), "X-Content-Type-Options": "nosniff"}
    parts = files.read(call.accounts.store, file)
    return StreamingResponse(parts, 200, headers, "application/octet-stream")


@router.delete("/v1/files/{file_id}")
async def delete_file(file_id: str, call: CurrentCall) -> Deleted:
    await call.accounts.write(files.hide, call.account.key.id, file_id)
    await sweep(call.accounts, files.remove_some_expired)
    return Deleted(id=file_id, object="file")


async def _read_form(request: Request) -> FormData:
    try:
        return await request.form(max_files=1, max_fields=8, max_part_size=2**16)
    except (ValueError, ClientDisconnect) as error:
        raise APIError("The body is not a whole multipart form.", param="file") from error
    except OSError as error:
        message = f"The server cannot take the file in: {error.strerror}."
        raise APIError(message, status=503, code="store_unavailable") from error


def _lifetime(form: FormData) -> int | None:
    seconds = form.get("expires_after[seconds]")
    with renaming({}):
        fields = {"purpose": form.get("purpose"), "expires_after": seconds and {"seconds": seconds}}
        expiry = Upload.model_validate(fields).expires_after
    return expiry.seconds if expiry else None
