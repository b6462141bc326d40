"""Deletes what has expired, a little at a time, so that the ledger never waits long."""

import asyncio
from contextlib import suppress

from gateway.accounts.directory import Directory
from gateway.batches import lines
from gateway.errors import APIError
from gateway.stored import files, responses

_SWEEP_SECONDS = 60
# SQLite gives its lock to whoever asks first, and those who wait ask only now and then.
_PAUSE_SECONDS = 0.03


async def sweep(directory: Directory) -> None:
    for remove_some in (
        responses.remove_some_expired,
        files.remove_some_expired,
        lines.remove_some_finished,
    ):
        while await directory.write(remove_some):
            await asyncio.sleep(_PAUSE_SECONDS)


async def keep_sweeping(directory: Directory) -> None:
    while True:
        # The ledger reports a store that cannot be written.
        with suppress(APIError):
            await sweep(directory)
        await asyncio.sleep(_SWEEP_SECONDS)
