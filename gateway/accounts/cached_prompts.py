"""Removes prompts from the disk cache when their time is up or their key is revoked."""

import asyncio
import logging
from collections.abc import Iterable

from backends.engine.tiers.folder import Folder
from gateway.accounts.registry import AccountRegistry
from gateway.settings import ServerSettings

log = logging.getLogger(__name__)


class CachedPrompts:
    """This is the gateway's work, since no model need be loaded, nor the disk cache be on."""

    def __init__(self, settings: ServerSettings, accounts: AccountRegistry) -> None:
        self._folder = Folder(settings.cache_folder)
        self._settings, self._accounts = settings, accounts
        accounts.on_revoked = self._revoke_soon

    async def sweep(self) -> None:
        await asyncio.to_thread(self._sweep, self._accounts.revoked)

    def _revoke_soon(self, key_ids: Iterable[str]) -> None:
        asyncio.get_running_loop().run_in_executor(None, self._revoke, key_ids)

    def _revoke(self, key_ids: Iterable[str]) -> None:
        for key_id in key_ids:
            try:
                self._folder.revoke(key_id)
            except OSError as error:
                log.error("cannot remove the cached prompts of %s: %s", key_id, error)

    def _sweep(self, revoked: set[str]) -> None:
        self._revoke(revoked & self._folder.owners())
        try:
            self._folder.remove_expired(self._settings.retention_seconds)
        except OSError as error:
            log.error("cannot remove expired prompts from the cache: %s", error)
