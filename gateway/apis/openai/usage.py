"""GET /v1/organization/usage/completions, /embeddings, /audio_transcriptions and /audio_speeches"""

import time
from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, Any

from fastapi import Query, Response
from pydantic import BaseModel
from sqlalchemy import Connection

from backends.base import Task
from gateway.accounts import keys
from gateway.accounts.ledger import IN_BATCH
from gateway.accounts.reports import Report, totals
from gateway.errors import GatewayError
from gateway.http.routing import CurrentCatalog, CurrentStore, Router
from gateway.models.catalog import Catalog
from schemas.openai.usage import (
    CompletionsResult,
    EmbeddingsResult,
    SpeechesResult,
    TranscriptionsResult,
    UsagePage,
    UsageQuery,
)

MAX_RESULTS = 50_000
# Seconds in a bucket, then the usual and the most buckets on a page.
_WIDTHS = {"1m": (60, 60, 1440), "1h": (3600, 24, 168), "1d": (86_400, 7, 31)}
_COLUMNS = {"user_id": "end_user", "api_key_id": "key_id", "model": "model"}
# Groupings under which every request here is alike.
_CONSTANTS = {
    "service_tier": "default",
    "api_source": "unlabeled",
    "completion_window": "unlabeled",
}
_PAGES: dict[Task, type[BaseModel]] = {
    "generate": UsagePage[CompletionsResult],
    "embed": UsagePage[EmbeddingsResult],
    "transcribe": UsagePage[TranscriptionsResult],
    "speak": UsagePage[SpeechesResult],
}

router = Router()
Asked = Annotated[UsageQuery, Query()]


@router.get("/v1/organization/usage/completions", response_model=_PAGES["generate"])
async def completions_usage(query: Asked, catalog: CurrentCatalog, store: CurrentStore) -> Response:
    return await store.read(_page, query, _report(query, "generate", catalog), "generate")


@router.get("/v1/organization/usage/embeddings", response_model=_PAGES["embed"])
async def embeddings_usage(query: Asked, catalog: CurrentCatalog, store: CurrentStore) -> Response:
    return await store.read(_page, query, _report(query, "embed", catalog), "embed")


@router.get("/v1/organization/usage/audio_transcriptions", response_model=_PAGES["transcribe"])
async def transcriptions_usage(
    query: Asked, catalog: CurrentCatalog, store: CurrentStore
) -> Response:
    """Translations count too."""
    return await store.read(_page, query, _report(query, "transcribe", catalog), "transcribe")


@router.get("/v1/organization/usage/audio_speeches", response_model=_PAGES["speak"])
async def speeches_usage(query: Asked, catalog: CurrentCatalog, store: CurrentStore) -> Response:
    return await store.read(_page, query, _report(query, "speak", catalog), "speak")


def _report(query: UsageQuery, task: Task, catalog: Catalog) -> Report:
    """From this page to the end of the last."""
    width, _, most = _WIDTHS[query.bucket_width]
    if (query.limit or 0) > most:
        message = f"`limit` can be at most {most} for buckets of {query.bucket_width}."
        raise GatewayError(message, param="limit")
    if query.end_time is not None and query.end_time <= query.start_time:
        raise GatewayError("`end_time` must be after `start_time`.", param="end_time")
    end = query.end_time or (int(time.time()) // width + 1) * width
    start = int(query.page.removeprefix("page_")) if query.page else query.start_time
    if query.page and not query.start_time <= start < end:
        raise GatewayError("`page` is from a query with other times.", param="page")
    given = {
        "end_user": query.user_ids,
        "model": query.models + [target.id for target in catalog.permitted(query.models)],
    }
    matches_nothing = query.project_ids or query.api_source == "agents_api"
    filters: dict[str, Collection[str]] = {name: each for name, each in given.items() if each}
    live = [task, "translate"] if task == "transcribe" else [task]
    tasks: dict[bool | None, Collection[str]] = {
        None: [*live, IN_BATCH + task],
        False: live,
        True: [IN_BATCH + task],
    }
    filters["task"] = [] if matches_nothing else tasks[query.batch]
    # No batch has audio, and translations must not become a group of their own.
    columns = _COLUMNS if task == "transcribe" else _COLUMNS | {"batch": "task"}
    groups = [column for name, column in columns.items() if name in query.group_by]
    return Report(start, end, width, groups, filters, MAX_RESULTS)


def _page(connection: Connection, query: UsageQuery, report: Report, task: Task) -> Response:
    width, usual, _ = _WIDTHS[query.bucket_width]
    first, names = report.start // width * width, keys.names(connection)
    end = min(report.end, first + width * (query.limit or usual))
    filters = dict(report.filters)
    if query.api_key_ids:
        filters["key_id"] = keys.ids_for(names, query.api_key_ids)
    buckets: dict[int, dict[str, Any]] = {
        at: {"start_time": max(at, report.start), "end_time": min(at + width, end), "results": []}
        for at in range(first, end, width)
    }
    constants = {name: value for name, value in _CONSTANTS.items() if name in query.group_by}
    for row in totals(connection, replace(report, end=end, filters=filters)):
        buckets[row["bucket"]]["results"].append(_result(row, names) | constants)
    following = f"page_{end}" if end < report.end else None
    fields = {"data": list(buckets.values()), "has_more": bool(following), "next_page": following}
    return Response(_PAGES[task](**fields).model_dump_json(), media_type="application/json")


def _result(row: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {name: row.get(column) or None for name, column in _COLUMNS.items()} | {
        "api_key_name": names.get(row.get("key_id", "")),
        "batch": row["task"].startswith(IN_BATCH) if "task" in row else None,
        "num_model_requests": row["requests"],
        "input_tokens": row["prompt_tokens"],
        "input_cached_tokens": row["cached_tokens"],
        "input_uncached_tokens": row["prompt_tokens"] - row["cached_tokens"],
        "output_tokens": row["completion_tokens"],
        "output_reasoning_tokens": row["reasoning_tokens"],
        "seconds": row["audio_seconds"],
        "characters": row["characters"],
    }
