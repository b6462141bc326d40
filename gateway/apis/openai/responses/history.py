"""Gathers the items that a response is to follow: those stored, then those sent."""

from collections.abc import Iterator
from contextlib import suppress

from gateway.apis.openai.responses import stored
from gateway.apis.openai.responses.compaction import kept
from gateway.apis.openai.responses.items import as_item
from gateway.constraints import budget
from gateway.errors import GatewayError, quoted
from gateway.inference.attempt import Attempt
from gateway.store.database import Store
from schemas.openai.chat import MAX_MESSAGES
from schemas.openai.response_items import CompactionItem, InputImage, Item, SentItem
from schemas.openai.responses import ResponseRequest

_KEPT_BYTES = 2**22


def draws_on_the_store(body: ResponseRequest) -> bool:
    return bool(body.previous_response_id) or any(i.type == "item_reference" for i in body.input)


async def read_history(attempt: Attempt, body: ResponseRequest) -> list[Item]:
    if not draws_on_the_store(body):
        return await attempt.prepare(lambda: list(map(as_item, _sent(body))))
    if not attempt.settings.store_responses:
        message = "This server stores no responses. Send the earlier items in `input`."
        raise GatewayError(message, param="previous_response_id", code="unsupported_parameter")
    store, most_bytes = attempt.store.database, 2 * attempt.settings.max_body_mb * 2**20
    return await attempt.prepare(
        lambda: _with_stored(store, attempt.key.id, body, most_bytes), is_simple=False
    )


def _sent(body: ResponseRequest) -> Iterator[SentItem]:
    return (item for item in budget.each(body.input) if item.type != "compaction_trigger")


def _with_stored(store: Store, key_id: str, body: ResponseRequest, most_bytes: int) -> list[Item]:
    items: list[Item] = []
    if earlier := body.previous_response_id:
        try:
            items = stored.input_of(store, key_id, earlier)
            output = stored.output_of(store, key_id, earlier)
        except stored.NotStoredError as error:
            raise GatewayError(
                error.message, param="previous_response_id", code="previous_response_not_found"
            ) from None
        items = (kept(items) if isinstance(output[0], CompactionItem) else items) + output
        items = _recent(items, most_bytes // 2) if body.truncation == "auto" else items
    outputs: dict[str, Item] = {}
    size = sum(len(item.model_dump_json()) for item in budget.each(items))
    for sent in _sent(body):
        is_stored = sent.type == "item_reference"
        items.append(_referred(store, key_id, sent, outputs) if is_stored else as_item(sent))
        size += len(items[-1].model_dump_json())
        if size > most_bytes or len(items) > MAX_MESSAGES:
            limits = f"{MAX_MESSAGES} items or {most_bytes} bytes"
            raise GatewayError(
                f"The conversation is over {limits}. Start a new one.", param="input"
            )
    return items


def _recent(items: list[Item], most_bytes: int) -> list[Item]:
    """Without the turns that no context could hold, so that a conversation can go on for ever."""
    size, in_images, start = 0, 0, len(items)
    for at, item in budget.each(reversed(list(enumerate(items)))):
        size, in_images = size + len(item.model_dump_json()), in_images + _image_bytes(item)
        is_large = size - in_images > _KEPT_BYTES or (in_images and size > most_bytes)
        if start < len(items) and (is_large or len(items) - at > MAX_MESSAGES // 2):
            roles = ("system", "developer")
            return [*(i for i in items[:start] if getattr(i, "role", "") in roles), *items[start:]]
        start = at if getattr(item, "role", "") == "user" else start
    return items


def _image_bytes(item: Item) -> int:
    """An image takes far fewer tokens than a text of its size."""
    parts = getattr(item, "content", None) or getattr(item, "output", None)
    images = [p for p in parts if isinstance(p, InputImage)] if isinstance(parts, list) else []
    return sum(len(image.image_url or "") for image in images)


def _referred(store: Store, key_id: str, sent: SentItem, known: dict[str, Item]) -> Item:
    id_ = sent.id or ""
    if id_ not in known:
        with suppress(stored.NotStoredError):
            known |= {item.id: item for item in stored.output_of(store, key_id, response_of(id_))}
    if id_ not in known:
        raise GatewayError(
            f"There is no stored item {quoted(id_)}.", kind="not_found", param="input"
        )
    return known[id_]


def item_id(prefix: str, response_id: str, position: int) -> str:
    """It holds its response's id, so that a reference to it needs no table."""
    return f"{prefix}_{response_id.partition('_')[2]}{position:06x}"


def response_of(id_: str) -> str:
    return f"resp_{id_.partition('_')[2][:-6]}"
