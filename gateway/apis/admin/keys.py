"""/admin/keys. A key is named by its name or its id."""

from fastapi import Response

from gateway.accounts import keys
from gateway.http.routing import CurrentAccounts, CurrentSettings, Router
from schemas.keys import CreatedKey, Key, KeyList, KeyTerms, NewKey

router = Router()


@router.post("/admin/keys")
async def create_key(body: NewKey, accounts: CurrentAccounts, response: Response) -> CreatedKey:
    response.headers["Cache-Control"] = "no-store"
    return await accounts.change(keys.create, body)


@router.get("/admin/keys")
async def list_keys(accounts: CurrentAccounts, settings: CurrentSettings) -> KeyList:
    """Oldest first, revoked ones included."""
    stored = await accounts.store.read(keys.by_digest)
    return KeyList(data=list(stored.values()), has_server_key=settings.api_key is not None)


@router.get("/admin/keys/{name:path}")
async def retrieve_key(name: str, accounts: CurrentAccounts) -> Key:
    return await accounts.store.read(keys.find, name)


@router.patch("/admin/keys/{name:path}")
async def update_key(name: str, body: KeyTerms, accounts: CurrentAccounts) -> Key:
    return await accounts.change(keys.change, name, body)


@router.delete("/admin/keys/{name:path}")
async def revoke_key(name: str, accounts: CurrentAccounts) -> Key:
    """Its running requests finish, and its usage stays in the ledger."""
    return await accounts.change(keys.revoke, name)
