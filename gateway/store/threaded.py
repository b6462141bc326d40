"""Deletes what has expired, a little at a time, so that the ledger never waits long."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from sqlalchemy import Connection

from gateway.accounts.registry import AccountRegistry
from gateway.batches import lines
from gateway.errors import APIError
from gateway.store import files, responses

_SWEEP_SECONDS = 60


async def sweep(accounts: AccountRegistry, *kinds: Callable[[Connection], bool]) -> None:
    # The ledger reports a store that cannot be written.
    with suppress(APIError):
        for remove_some in kinds:
            while await accounts.write(remove_some):
                await asyncio.sleep(files.PAUSE_SECONDS)


async def keep_sweeping(accounts: AccountRegistry) -> None:
    while True:
        await sweep(
            accounts,
            responses.remove_some_expired,
            files.remove_some_expired,
            lines.remove_some_finished,
        )
        await asyncio.sleep(_SWEEP_SECONDS)
