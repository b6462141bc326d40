"""/v1/responses"""

import logging
import time
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Query, Response
from pydantic import BaseModel

from gateway.apis.openai.passthrough import has_token_ids
from gateway.apis.openai.responses import stored
from gateway.apis.openai.responses.compaction import for_summary, kept, sealed_summary
from gateway.apis.openai.responses.decode import NAMES, decode_response
from gateway.apis.openai.responses.encode import ResponseEncoder, token_usage
from gateway.apis.openai.responses.history import draws_on_the_store, read_history
from gateway.apis.openai.responses.tools import Toolset
from gateway.chat.conversation import Conversation
from gateway.errors import GatewayError, renaming
from gateway.http.replies import Reply, Stream, Whole, headers_for, whole
from gateway.http.routing import CurrentAccount, CurrentAttempt, CurrentStore, Router
from gateway.inference.attempt import Attempt
from gateway.inference.chat import chat, count_tokens
from gateway.inference.generation import Generation
from gateway.store import pieces, quota, responses
from gateway.store.ids import new_id
from schemas.common import Deleted, PageQuery
from schemas.openai.response_items import CompactionItem, Item, ItemPage
from schemas.openai.response_tools import HostedTool
from schemas.openai.responses import (
    ENCRYPTED_REASONING,
    CompactedResponse,
    InputTokens,
    ModelResponse,
    ResponseOptions,
    ResponseRequest,
)

log = logging.getLogger(__name__)

_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}

router = Router("any key")


@router.inference(
    "/v1/responses", "chat", has_token_ids=has_token_ids, response_model=ModelResponse
)
async def create_response(body: ResponseRequest, attempt: CurrentAttempt) -> Reply:
    """With `stream`, the reply is OpenAI's server-sent events."""
    if is_stored := body.store and attempt.settings.store_responses:
        size, most = attempt.context.body_bytes, attempt.settings.storage_bytes
        await attempt.store.read(quota.check, attempt.key.id, size, most)
    items = await read_history(attempt, body)
    compacts = any(item.type == "compaction_trigger" for item in body.input)
    with renaming(NAMES):
        conversation, toolset = await _decode(attempt, body, items)
        conversation = for_summary(conversation) if compacts else conversation
        generation = await chat(attempt, body.model, conversation, body.end_user)
    response = _empty_response(attempt, body, conversation, is_stored)
    encoder = ResponseEncoder(response, toolset, ENCRYPTED_REASONING in body.include, compacts)
    attempt.context.reply_id = response.id
    steps = _steps(attempt, encoder, generation, items)
    headers = headers_for(generation, toolset.omitted)
    if body.stream:
        return Stream(steps, encoder, headers, encoder.heartbeat)
    async for _ in steps:
        pass
    return await attempt.encode(lambda: Whole(response.model_dump_json(by_alias=True), headers))


@router.inference(
    "/v1/responses/compact", "chat", has_token_ids=has_token_ids, response_model=CompactedResponse
)
async def compact_conversation(body: ResponseRequest, attempt: CurrentAttempt) -> Reply:
    """Its `output` takes the place of the conversation in the next request. Nothing is stored."""
    items = await read_history(attempt, body)
    with renaming(NAMES):
        conversation, _ = await _decode(attempt, body, items)
        generation = await chat(attempt, body.model, for_summary(conversation), body.end_user)
    [choice], usage = await generation.whole()
    summary = CompactionItem(id=new_id("cmp_"), encrypted_content=sealed_summary(choice.texts))
    compacted = CompactedResponse(
        id=new_id("resp_"),
        created_at=int(time.time()),
        output=[*kept(items), summary],
        usage=token_usage(usage),
        dropped=usage.dropped,
    )
    return await attempt.encode(lambda: whole(compacted, generation))


@router.inference("/v1/responses/input_tokens", None, has_token_ids=lambda _: True)
async def count_input_tokens(body: ResponseRequest, attempt: CurrentAttempt) -> InputTokens:
    items = await read_history(attempt, body)
    with renaming(NAMES):
        conversation, _ = await _decode(attempt, body, items)
        return InputTokens(input_tokens=await count_tokens(attempt, body.model, conversation))


@router.get("/v1/responses/{response_id}", response_model=ModelResponse)
async def retrieve_response(
    response_id: str, account: CurrentAccount, store: CurrentStore, stream: bool = False
) -> Response:
    if stream:
        message = "`stream` is not supported here, as no response runs in the background."
        raise GatewayError(message, param="stream", code="unsupported_parameter")
    found = await store.for_key(stored.as_json, account.key.id, response_id)
    return Response(found, media_type="application/json")


@router.delete("/v1/responses/{response_id}")
async def delete_response(
    response_id: str, account: CurrentAccount, store: CurrentStore
) -> Deleted:
    if not await store.write(responses.remove, account.key.id, response_id):
        raise stored.NotStoredError(response_id)
    await store.sweep(pieces.remove_some_loose)
    return Deleted(id=response_id, object="response.deleted")


@router.get("/v1/responses/{response_id}/input_items", response_model=ItemPage)
async def list_input_items(
    response_id: str,
    page: Annotated[PageQuery, Query()],
    account: CurrentAccount,
    store: CurrentStore,
) -> Response:
    """Those of earlier responses too."""
    found = await store.for_key(stored.page_of_input, account.key.id, response_id, page)
    return Response(found, media_type="application/json")


async def _decode(
    attempt: Attempt, body: ResponseRequest, items: list[Item]
) -> tuple[Conversation, Toolset]:
    def decode() -> tuple[Conversation, Toolset]:
        toolset = Toolset(body.tools, items)
        return decode_response(body, items, toolset), toolset

    return await attempt.prepare(decode, is_simple=not draws_on_the_store(body))


def _empty_response(
    attempt: Attempt, body: ResponseRequest, conversation: Conversation, is_stored: bool
) -> ModelResponse:
    """It gives the sampling that is used. An upstream's own defaults are taken to be OpenAI's."""
    served = attempt.find(body.model).model.served
    sampling = _SAMPLING | (served.defaults if served else {}) | conversation.settings.sampling
    fields = {name: getattr(body, name) for name in ResponseOptions.model_fields}
    fields |= {name: sampling[name] for name in _SAMPLING}
    fields["tools"] = [tool for tool in body.tools if not isinstance(tool, HostedTool)]
    fields |= {"store": is_stored, "safety_identifier": body.safety_identifier or None}
    return ModelResponse(
        id=new_id("resp_"), created_at=int(time.time()), model=body.model, **fields
    )


async def _steps(
    attempt: Attempt, encoder: ResponseEncoder, generation: Generation, items: list[Item]
) -> AsyncIterator[list[BaseModel]]:
    yield encoder.take_events()
    async for events in generation.steps:
        for event in events:
            encoder.read(event)
        yield encoder.take_events()
    encoder.finish()
    if encoder.response.store:
        await _save(attempt, encoder.response, items)
    yield encoder.last_events()


async def _save(attempt: Attempt, response: ModelResponse, items: list[Item]) -> None:
    packed = await attempt.encode(lambda: stored.pack(attempt.key.id, response, items))
    try:
        await responses.save(attempt.store, packed, attempt.settings.retention_seconds)
    except GatewayError as error:
        # It is billed, so the caller gets it.
        log.error("cannot store a response: %s", error)
        response.store = False
