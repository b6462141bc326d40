"""Stored responses. Each has all of its history, so that deleting one breaks no other."""

import time
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from sqlalchemy import ColumnElement, Connection, delete, insert, select

from gateway.store.tables import responses
from schemas.openai.response_items import Item
from schemas.openai.responses import ModelResponse

_items = TypeAdapter(list[Item])
# Those of earlier turns would be most of what is stored.
_LOGPROBS: Any = {"__all__": {"content": {"__all__": {"logprobs"}}}}


class Stored(NamedTuple):
    response: ModelResponse
    input: list[Item]


def save(connection: Connection, key_id: str, stored: Stored, seconds: int) -> None:
    response = stored.response
    data = {
        "body": response.model_dump_json(by_alias=True).encode(),
        "input": _items.dump_json(stored.input, exclude=_LOGPROBS),
    }
    row = {"id": response.id, "key_id": key_id, "expires_at": int(time.time()) + seconds}
    connection.execute(insert(responses).values(**row, **data))


def find(connection: Connection, key_id: str, id_: str) -> Stored | None:
    row = connection.execute(select(responses).where(_visible(key_id, id_))).first()
    if row is None:
        return None
    return Stored(ModelResponse.model_validate_json(row.body), _items.validate_json(row.input))


def find_alone(connection: Connection, key_id: str, id_: str) -> ModelResponse | None:
    """Without its history, which can be far larger."""
    body = connection.scalar(select(responses.c.body).where(_visible(key_id, id_)))
    return None if body is None else ModelResponse.model_validate_json(body)


def remove(connection: Connection, key_id: str, id_: str) -> bool:
    return bool(connection.execute(delete(responses).where(_visible(key_id, id_))).rowcount)


def remove_some_expired(connection: Connection) -> bool:
    """False once there are none."""
    expired = select(responses.c.id).where(responses.c.expires_at <= time.time()).limit(100)
    return bool(connection.execute(delete(responses).where(responses.c.id.in_(expired))).rowcount)


def _visible(key_id: str, id_: str) -> ColumnElement[bool]:
    own = (responses.c.id == id_) & (responses.c.key_id == key_id)
    return own & (responses.c.expires_at > time.time())
