"""/admin/keys. A key is named by its name or its id."""

from fastapi import Response

from gateway.accounts import keys
from gateway.http.routing import CurrentDirectory, new_router
from schemas.keys import CreatedKey, Key, KeyList, KeyTerms, NewKey

router = new_router()


@router.post("/admin/keys")
async def create_key(body: NewKey, accounts: CurrentDirectory, response: Response) -> CreatedKey:
    response.headers["Cache-Control"] = "no-store"
    return await accounts.change(keys.create, body)


@router.get("/admin/keys")
async def list_keys(accounts: CurrentDirectory) -> KeyList:
    """Oldest first, revoked ones included."""
    return KeyList(data=list((await accounts.read(keys.by_digest)).values()))


@router.get("/admin/keys/{name:path}")
async def retrieve_key(name: str, accounts: CurrentDirectory) -> Key:
    return await accounts.read(keys.find, name)


@router.patch("/admin/keys/{name:path}")
async def update_key(name: str, body: KeyTerms, accounts: CurrentDirectory) -> Key:
    return await accounts.change(keys.change, name, body)


@router.delete("/admin/keys/{name:path}")
async def revoke_key(name: str, accounts: CurrentDirectory) -> Key:
    """Its running requests finish, and its usage stays in the ledger."""
    return await accounts.change(keys.revoke, name)
