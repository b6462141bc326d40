"""Turns responses into the store's lines, and back. None of this is for the event loop.

What is only sent on to a client is never parsed, since a line can hold 10,000 parts.
"""

from collections.abc import Iterator

from pydantic import TypeAdapter
from pydantic_core import from_json

from gateway.constraints import budget
from gateway.errors import GatewayError, quoted
from gateway.store import pieces, responses
from gateway.store.database import Store
from gateway.store.responses import Packed, Roots
from schemas.common import PageQuery
from schemas.openai.response_items import Item, ItemPage
from schemas.openai.responses import ModelResponse

_item = TypeAdapter[Item](Item)
# An item's type and id come first, and fit in this many bytes.
_OPENING_BYTES = 1300


class NotStoredError(GatewayError):
    def __init__(self, id_: str) -> None:
        message = f"There is no stored response {quoted(id_)} for this key; it may have expired."
        super().__init__(message, kind="not_found", code="response_not_found")


def pack(key_id: str, response: ModelResponse, items: list[Item]) -> Packed:
    head = response.model_dump_json(by_alias=True, exclude={"output"}).encode()
    body = [head, *map(_item.dump_json, budget.each(response.output))]
    return responses.pack(response.id, key_id, body, map(_item.dump_json, budget.each(items)))


def as_json(store: Store, key_id: str, id_: str) -> bytes:
    head, *output = _lines(store, id_, _find(store, key_id, id_).body)
    return b'%b,"output":[%b]}' % (head.removesuffix(b"}"), b",".join(output))


def page_of_input(store: Store, key_id: str, id_: str, page: PageQuery) -> bytes:
    lines = list(_lines(store, id_, _find(store, key_id, id_).input))
    lines = lines[:: 1 if page.order == "asc" else -1]
    ids = [from_json(line[:_OPENING_BYTES], allow_partial=True)["id"] for line in lines]
    ends = {item_id: at for at, item_id in enumerate(ids, 1)} | {None: 0}
    if (start := ends.get(page.after)) is None:
        raise GatewayError("`after` is not one of this response's input items.", param="after")
    end = start + page.limit
    shown = ids[start:end] or [""]
    envelope = ItemPage(data=[], first_id=shown[0], last_id=shown[-1], has_more=end < len(ids))
    data = b'"data":[%b]' % b",".join(lines[start:end])
    return envelope.model_dump_json().encode().replace(b'"data":[]', data, 1)


def input_of(store: Store, key_id: str, id_: str) -> list[Item]:
    return list(map(_item.validate_json, _lines(store, id_, _find(store, key_id, id_).input)))


def output_of(store: Store, key_id: str, id_: str) -> list[Item]:
    _, *output = _lines(store, id_, _find(store, key_id, id_).body)
    return [_item.validate_json(_without_logprobs(line)) for line in budget.each(output)]


def _without_logprobs(line: bytes) -> bytes:
    """No later turn needs them. A model's message has one part, and they are its last field."""
    start, found, _ = line.partition(b',"logprobs":[{')
    return start + b"}]}" if found and line.startswith(b'{"type":"message"') else line


def _find(store: Store, key_id: str, id_: str) -> Roots:
    with store.reading() as connection:
        if (roots := responses.find(connection, key_id, id_)) is None:
            raise NotStoredError(id_)
        return roots


def _lines(store: Store, id_: str, root: bytes) -> Iterator[bytes]:
    try:
        yield from budget.each(pieces.read(store, root))
    except pieces.GoneError:
        raise NotStoredError(id_) from None
