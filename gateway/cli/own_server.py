"""A server for one model, inside the command that uses it. Only that command has its key."""

import asyncio
import secrets
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import uvloop

from backends.system.logs import configure_logging
from gateway import server
from gateway.accounts.registry import AccountRegistry
from gateway.cli.client import Client
from gateway.cli.common import read_settings
from gateway.cli.unserved import with_additions
from gateway.models.catalog import Catalog
from gateway.settings import Settings
from gateway.settings.overrides import override
from gateway.store.database import Store


@contextmanager
def own_server(
    name: str, config: Path | None, context: int | None, assignments: list[str]
) -> Iterator[tuple[Client, str]]:
    """Yields a client once the model is loaded, with the model's name. Nothing of it is kept."""
    settings, name = _settings_for(name, config)
    override(settings, context, assignments)
    key, ready, stop = secrets.token_urlsafe(), Future[None](), Future[None]()
    with (
        TemporaryDirectory() as folder,
        closing(Store(Path(folder))) as store,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        client = Client(f"http://127.0.0.1:{listener.getsockname()[1]}", key)
        work = _serve(Catalog(settings), listener, AccountRegistry(store, key), ready, stop)
        thread = threading.Thread(target=uvloop.run, args=[work], daemon=True)
        thread.start()
        try:
            ready.result()
            yield client, name
        finally:
            stop.set_result(None)
            thread.join()


def _settings_for(name: str, config: Path | None) -> tuple[Settings, str]:
    offered = with_additions(read_settings(config))
    if model := offered.model_behind(name):
        models = {id_: each for id_, each in offered.models.items() if each is model}
    else:
        [name] = models = read_settings(config, [name]).models
    for each in models.values():
        each.preload, each.idle_timeout = True, None
    offered.server.disk_cache = False
    # The log would break into the chat. A download shows its progress even so.
    if offered.server.log_level != "debug":
        offered.server.log_level = "warning"
    configure_logging(offered.server.log_level, offered.server.log_format)
    return Settings(server=offered.server, models=models), name


async def _serve(
    catalog: Catalog,
    listener: socket.socket,
    accounts: AccountRegistry,
    ready: Future[None],
    stop: Future[None],
) -> None:
    recording = asyncio.create_task(accounts.ledger.run())
    loading, stopped = asyncio.create_task(catalog.start()), asyncio.wrap_future(stop)
    try:
        gateway = await asyncio.to_thread(server.build, catalog, accounts)
        async with server.listening(gateway, listener, catalog.machine.settings, accounts):
            await asyncio.wait([loading, stopped], return_when=asyncio.FIRST_COMPLETED)
            if loading.done():
                ready.set_result(loading.result())
                await stopped
    except Exception as error:
        ready.set_exception(error)
    finally:
        loading.cancel()
        await catalog.close()
        accounts.ledger.stop()
        await recording
