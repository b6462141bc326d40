"""Keeps a task that should last as long as its process from ending in silence."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

log = logging.getLogger(__name__)

PAUSE_SECONDS = 1.0


async def supervised(work: Callable[[], Awaitable[None]]) -> None:
    """Starts it again whenever it fails, until it returns or is cancelled."""
    while True:
        try:
            return await work()
        except Exception:
            log.exception("%s failed, and is being started again", getattr(work, "__name__", work))
            await asyncio.sleep(PAUSE_SECONDS)
