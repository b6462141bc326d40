"""/v1/responses"""

import logging
import time
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, TypeVar

from fastapi import Query, Response
from pydantic import BaseModel, ValidationError

from gateway.apis.openai.responses.decode import NAMES, chat_fields
from gateway.apis.openai.responses.encode import ResponseWriter
from gateway.apis.openai.responses.history import read_history
from gateway.errors import APIError, quoted, renaming
from gateway.http.routing import new_router
from gateway.http.streaming import Steps, event_stream
from gateway.inference.attempt import Call, CurrentCall
from gateway.inference.chat import start_chat
from gateway.inference.overflow import fit_chat
from gateway.inference.upstream.relay import Relay
from gateway.models.upstream_errors import broken
from gateway.store import responses
from gateway.store.ids import new_id
from gateway.store.responses import Stored
from schemas.common import Deleted, Page, PageQuery, TokenUsage
from schemas.openai.chat import ChatChunk, ChatRequest
from schemas.openai.response_items import Item
from schemas.openai.responses import InputTokens, ModelResponse, ResponseOptions, ResponseRequest

log = logging.getLogger(__name__)

T = TypeVar("T")

router = new_router("any key")


@router.post("/v1/responses", response_model=ModelResponse)
async def create_response(body: ResponseRequest, call: CurrentCall) -> Response:
    """With `stream`, the reply is OpenAI's server-sent events."""
    items = await read_history(call, body)
    with renaming(NAMES):
        chunks, headers = await _start(call, body, items)
    options = {name: getattr(body, name) for name in ResponseOptions.model_fields}
    options["store"] = body.store and call.settings.store_responses
    own = {"id": new_id("resp_"), "created_at": int(time.time()), "model": body.model}
    writer = ResponseWriter(response := ModelResponse(**options, **own))
    call.work.reply_id = response.id
    steps = _events(call, writer, chunks, items)
    if body.stream:
        return event_stream(steps, call, headers, writer)
    async for _ in steps:
        pass
    return Response(response.model_dump_json(by_alias=True), 200, headers, "application/json")


@router.post("/v1/responses/input_tokens")
async def count_input_tokens(body: ResponseRequest, call: CurrentCall) -> InputTokens:
    items = await read_history(call, body)
    with renaming(NAMES):
        chat = await _as_chat(call, body, items)
        await call.admit(body.model, "generate")
        _, tokens, _ = await fit_chat(call, chat, truncate=body.truncation == "auto")
    return InputTokens(input_tokens=len(tokens))


@router.get("/v1/responses/{response_id}")
async def retrieve_response(
    response_id: str, call: CurrentCall, stream: bool = False
) -> ModelResponse:
    if stream:
        message = "`stream` is not supported here, as no response runs in the background."
        raise APIError(message, param="stream", code="unsupported_parameter")
    return await _find(call, responses.find_alone, response_id)


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, call: CurrentCall) -> Deleted:
    if not await call.accounts.write(responses.remove, call.account.key.id, response_id):
        raise _not_found(response_id)
    return Deleted(id=response_id, object="response.deleted")


@router.get("/v1/responses/{response_id}/input_items")
async def list_input_items(
    response_id: str, page: Annotated[PageQuery, Query()], call: CurrentCall
) -> Page[Item]:
    """Those of earlier responses too."""
    stored = await _find(call, responses.find, response_id)
    items = stored.input[:: 1 if page.order == "asc" else -1]
    ends = {item.id: at for at, item in enumerate(items, 1)} | {None: 0}
    if page.after not in ends:
        raise APIError("`after` is not one of this response's input items.", param="after")
    return Page[Item].of(items[ends[page.after] :], page.limit)


async def _as_chat(call: Call, body: ResponseRequest, items: list[Item]) -> ChatRequest:
    return await call.prepare(
        lambda: ChatRequest.model_validate(chat_fields(body, items)),
        is_simple=not body.previous_response_id,
    )


async def _start(
    call: Call, body: ResponseRequest, items: list[Item]
) -> tuple[Steps, dict[str, str]]:
    if (target := call.catalog.find(body.model, call.account.key.models)).model.upstream:
        fields = chat_fields(body, items) | {
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        chunks = await Relay(call, target, "/v1/chat/completions", fields).chunks()
        return ([_as_chunk(body.model, each)] async for each in chunks), {}
    chat = await _as_chat(call, body, items)
    reply, headers = await start_chat(call, chat, truncate=body.truncation == "auto")
    return reply.chunks(call.settings.heartbeat_seconds, include_usage=True), headers


def _as_chunk(model: str, chunk: dict[str, Any]) -> BaseModel:
    """An upstream's, which may lack what ours always have."""
    if usage := chunk.get("usage"):
        return TokenUsage.of(usage)
    try:
        own = {"id": "", "created": 0, "model": model}
        return ChatChunk.model_validate(own | {"choices": chunk.get("choices") or []})
    except ValidationError as error:
        raise broken(model, "sent a chunk that is not a chat's") from error


async def _events(
    call: Call, writer: ResponseWriter, steps: Steps, items: list[Item]
) -> AsyncIterator[list[BaseModel]]:
    yield writer.take_events()
    spoke_at = time.monotonic()
    async for chunks in steps:
        for chunk in chunks:
            writer.read(chunk)
        events = writer.take_events()
        if not events and time.monotonic() - spoke_at >= call.settings.heartbeat_seconds / 2:
            writer.beat()
            events = writer.take_events()
        if events:
            spoke_at = time.monotonic()
            yield events
    writer.finish()
    if writer.response.store:
        stored, seconds = Stored(writer.response, items), call.settings.retention_seconds
        try:
            await call.accounts.write(responses.save, call.account.key.id, stored, seconds)
        except APIError as error:
            # It is billed, so the caller gets it.
            log.error("cannot store a response: %s", error)
            writer.response.store = False
    yield writer.last_events()


async def _find(call: Call, query: Callable[..., T | None], id_: str) -> T:
    if (found := await call.accounts.read(query, call.account.key.id, id_)) is None:
        raise _not_found(id_)
    return found


def _not_found(id_: str) -> APIError:
    message = f"There is no stored response {quoted(id_)} for this key; it may have expired."
    return APIError(message, status=404, code="response_not_found")
