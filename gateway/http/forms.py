"""Reads a multipart form, whose file goes to disk as it comes."""

import asyncio
import shutil
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from tempfile import NamedTemporaryFile
from typing import Any

from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

from gateway.errors import GatewayError
from gateway.http.api import context_of
from gateway.http.bodies import encoding_of
from gateway.http.encodings import unsupported
from schemas.uploads import UploadedFile

# For what an upload has around its file.
_FORM_BYTES = 2**12
_MOST_FIELDS, _LONGEST_FIELD = 256, 2**16


async def read_form(
    request: Request, most_bytes: int, too_large: GatewayError, hold: Callable[[int], None]
) -> FormData:
    """The route's path must be among its API's `form_paths`. The result has to be closed.

    `hold` comes from `Account.uploading`.
    """
    if encoding := encoding_of(request.headers):
        raise unsupported(encoding)
    declared, size = int(request.headers.get("content-length", 0)), 0

    async def counting() -> Message:
        nonlocal size
        size += len((message := await request.receive()).get("body", b""))
        if max(size, declared) - _FORM_BYTES > most_bytes:
            raise too_large
        hold(max(size, declared))
        return message

    limited = Request(request.scope, counting)
    try:
        with _disk_errors():
            return await limited.form(
                max_files=1, max_fields=_MOST_FIELDS, max_part_size=_LONGEST_FIELD
            )
    except (ValueError, ClientDisconnect, HTTPException) as error:
        cause = f" {error.detail}" if isinstance(error, HTTPException) else ""
        message = f"The body is not a whole multipart form.{cause}"
        raise GatewayError(message, param="file") from error


@asynccontextmanager
async def form_fields(
    request: Request, megabytes: int, setting: str
) -> AsyncIterator[dict[str, Any]]:
    """As JSON would give them, with an UploadedFile for the file. An empty field is absent."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise GatewayError("Send a multipart form with a `file` and a `model`.", param="file")
    message = f"The file is over {megabytes} MB. Compress or split it, or raise `{setting}`."
    too_large = GatewayError(message, param="file", code="request_too_large")
    account = context_of(request.scope).account
    assert account is not None
    with _disk_errors():
        kept = NamedTemporaryFile(prefix="hearthgate-upload-")  # noqa: SIM115
    with kept, account.uploading() as hold:
        with account.preparing():
            form = await read_form(request, megabytes * 2**20, too_large, hold)
            try:
                fields = await _as_fields(form, kept)
            finally:
                await form.close()
        yield fields


async def _as_fields(form: FormData, kept: Any) -> dict[str, Any]:
    """Starlette's own file has no name, by which a worker could open it."""
    fields: dict[str, Any] = {}
    for name in form:
        values: list[Any] = [each for each in form.getlist(name) if each]
        for at, value in enumerate(values):
            if isinstance(value, UploadFile):
                with _disk_errors():
                    await asyncio.to_thread(shutil.copyfileobj, value.file, kept)
                    kept.flush()
                values[at] = UploadedFile(kept.name, kept.tell(), value.filename or "")
        if values:
            is_list = name.endswith("[]") or len(values) > 1
            fields[name.removesuffix("[]")] = values if is_list else values[0]
    return fields


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"The server cannot take the file in: {error.strerror}."
        raise GatewayError(message, kind="unavailable", code="store_unavailable") from error
