"""Makes, finds, changes and revokes stored keys."""

import hashlib
import secrets
import time
from collections.abc import Collection

from sqlalchemy import Connection, func, insert, or_, select, update

from gateway.errors import GatewayError, quoted
from gateway.store.tables import keys
from schemas.keys import CreatedKey, Key, KeyTerms, NewKey

MAX_KEYS = 100_000

# Callers who have no stored key: the holder of --api-key, and anyone while the server is open.
SERVER_KEY = Key(id="api-key", name="api-key", admin=True)
ANONYMOUS = Key(id="anonymous", name="anonymous")


def digest(secret: str) -> str:
    """A secret has 256 random bits, so neither salt nor a slow hash would add anything."""
    return hashlib.sha256(secret.encode()).hexdigest()


def by_digest(connection: Connection) -> dict[str, Key]:
    rows = connection.execute(select(keys).order_by(keys.c.created_at, keys.c.name)).mappings()
    return {row["digest"]: Key.model_construct(**row) for row in rows}


def names(connection: Connection) -> dict[str, str]:
    """By id, for every id that the ledger may hold."""
    stored = {row.id: row.name for row in connection.execute(select(keys.c.id, keys.c.name))}
    return stored | {key.id: key.name for key in (SERVER_KEY, ANONYMOUS)}


def ids_for(known: dict[str, str], wanted: Collection[str]) -> list[str]:
    """`known` is from `names`, and `wanted` has names or ids."""
    asked = set(wanted)
    return [id_ for id_, name in known.items() if id_ in asked or name in asked]


def create(connection: Connection, new: NewKey) -> CreatedKey:
    _check_terms(new)
    _check_name(connection, new.name)
    if connection.scalars(select(func.count()).select_from(keys)).one() >= MAX_KEYS:
        raise GatewayError(f"The store has {MAX_KEYS} keys, the most that it takes.")
    secret = f"hg-{secrets.token_hex(32)}"
    made = {"id": f"key_{secrets.token_hex(8)}", "hint": secret[:7], "created_at": int(time.time())}
    fields = new.model_dump() | made
    connection.execute(insert(keys).values(**fields, digest=digest(secret)))
    return CreatedKey(**fields, key=secret)


def find(connection: Connection, name: str) -> Key:
    """By name or id. A revoked key's name may be used again, so the one in use comes first."""
    query = select(keys).where(or_(keys.c.id == name, keys.c.name == name))
    order = keys.c.id != name, keys.c.revoked_at.desc().nulls_first()
    if (row := connection.execute(query.order_by(*order)).mappings().first()) is None:
        raise GatewayError(
            f"There is no key {quoted(name)}.", kind="not_found", code="key_not_found"
        )
    return Key.model_construct(**row)


def change(connection: Connection, name: str, terms: KeyTerms) -> Key:
    _check_terms(terms)
    key = find(connection, name)
    if key.revoked_at is not None:
        raise GatewayError(
            f"The key {quoted(name)} is revoked. Create another.", code="key_revoked"
        )
    values = terms.model_dump(exclude_unset=True)
    if (new_name := values.pop("name", None)) and new_name != key.name:
        _check_name(connection, new_name)
        values["name"] = new_name
    return _set(connection, key, values)


def revoke(connection: Connection, name: str) -> Key:
    key = find(connection, name)
    return _set(connection, key, {"revoked_at": key.revoked_at or int(time.time())})


def _set(connection: Connection, key: Key, values: dict[str, object]) -> Key:
    if values:
        connection.execute(update(keys).where(keys.c.id == key.id).values(values))
    return key.model_copy(update=values)


def _check_name(connection: Connection, name: str) -> None:
    in_use = select(keys.c.id).where(keys.c.name == name, keys.c.revoked_at.is_(None))
    if name in (SERVER_KEY.name, ANONYMOUS.name) or connection.scalar(in_use):
        message = f"The name {quoted(name)} is in use. Choose another."
        raise GatewayError(message, param="name", code="name_in_use")


def _check_terms(terms: KeyTerms) -> None:
    if terms.expires_at is not None and terms.expires_at <= time.time():
        raise GatewayError("The expiry is in the past.", param="expires_at")
