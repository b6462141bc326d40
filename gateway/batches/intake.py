"""Reads a batch's file into rows, a page at a time."""

import io
import json
import zlib
from collections.abc import Iterator
from typing import Any

from pydantic_core import to_json

from backends.system.files import as_text
from gateway.batches import lines, records
from gateway.batches.lines import Line
from gateway.batches.records import Lease
from gateway.errors import GatewayError, validated
from gateway.inference.parsing import parse_json
from gateway.settings import ServerSettings
from gateway.store import files
from gateway.store.database import Store
from schemas.openai.batches import Batch, BatchLine

MAX_LINES = 1_000_000
# Beyond this many, they must not be most of the lines: an error is far longer than a bad line.
MAX_BAD_LINES = 100
# What a prompt is made of, in about the order that templates write it.
_PROMPT_FIELDS = (
    "tools",
    "instructions",
    "response_format",
    "text",
    "messages",
    "input",
    "prompt",
)


def take_in(store: Store, lease: Lease, batch: Batch, settings: ServerSettings) -> None:
    """Raises GatewayError if the file as a whole cannot be used."""
    with store.reading() as connection:
        file = files.find(connection, lease.key_id, batch.input_file_id)
        done = lines.last_added(connection, batch.id)
    page, size = list[Line](), 0
    for line in _lines(files.opened(store, file), batch.endpoint, settings.max_body_mb * 2**20):
        if line.line > done:
            page.append(line)
            size += len(line.data)
        if len(page) == lines.PAGE_LINES or size > lines.PAGE_BYTES:
            _save(store, lease, page, settings.storage_bytes)
            page, size = [], 0
    _save(store, lease, page, settings.storage_bytes)


def _save(store: Store, lease: Lease, page: list[Line], most_bytes: int) -> None:
    if page:
        with store.writing() as connection:
            records.renew(connection, lease)
            lines.add(connection, lease.batch_id, lease.key_id, page, most_bytes)


def _lines(data: io.BufferedReader, endpoint: str, longest: int) -> Iterator[Line]:
    count = bad = 0
    for count, (number, text) in enumerate(_texts(data, longest), 1):
        if count > MAX_LINES:
            raise GatewayError(f"The file has over {MAX_LINES} requests.", code="too_many_lines")
        line = _read(number, text, endpoint, longest)
        bad += line.state == "failed"
        if bad > max(MAX_BAD_LINES, count // 2):
            cause = json.loads(line.data)["error"]["message"]
            message = f"{bad} of the file's first {count} lines are not requests."
            raise GatewayError(f"{message} Line {number}: {cause}", code="too_many_bad_lines")
        yield line
    if not count:
        raise GatewayError("The file has no requests.", code="empty_file")


def _texts(data: io.BufferedReader, longest: int) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, numbered as an editor would. One that is too long is cut."""
    # Bytes that are not UTF-8 are kept, so that only their own line fails.
    stream, number = as_text(data, "surrogateescape"), 0
    try:
        while text := (rest := stream.readline(longest + 1)):
            while rest and not rest.endswith("\n"):
                rest = stream.readline(longest)
            number += 1
            if text.strip():
                yield number, text.rstrip("\n")
    except UnicodeError as error:
        message = f"The file is not valid {stream.encoding} text. Save it as UTF-8."
        raise GatewayError(message, code="invalid_json") from error


def _read(number: int, text: str, endpoint: str, longest: int) -> Line:
    line = Line(number, "null", "", "waiting", b"")
    try:
        if len(text) > longest:
            raise GatewayError("The line is longer than `max_body_mb`.", code="request_too_large")
        fields = parse_json(text.encode(errors="surrogateescape"), "The line")
        if not isinstance(fields, dict):
            raise GatewayError("The line must be one JSON object.", code="invalid_json")
        line = line._replace(custom_id=_name_of(fields))
        request = validated(BatchLine, fields)
        url = _check(request, endpoint)
    except GatewayError as error:
        return line.refused(error)
    return line._replace(
        rank=_rank(request.body), data=b"%b %b" % (url.encode(), to_json(request.body))
    )


def _name_of(fields: dict[str, Any]) -> str:
    name = fields.get("custom_id")
    return json.dumps(name[:200] if isinstance(name, str) else None)


def _check(request: BatchLine, endpoint: str) -> str:
    url = request.url or endpoint
    if not url or endpoint not in ("", url):
        raise GatewayError(
            f"`url` must be {endpoint or 'given'}.", param="url", code="mismatched_url"
        )
    if request.body.get("stream") not in (None, False):
        raise GatewayError("A batch's lines cannot `stream`.", param="body.stream")
    return url


def _rank(body: dict[str, Any]) -> str:
    """Checksums of ever longer starts of its prompt, so that common starts sort together."""
    text = to_json([body.get(name) for name in _PROMPT_FIELDS])
    starts = [to_json(body.get("model")), *(text[: 2**power] for power in range(6, 18))]
    return "".join(f"{zlib.crc32(each) & 0xFFFF:04x}" for each in starts)
