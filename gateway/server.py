"""The server's life: take the port, load the models, serve, and let requests finish."""

import asyncio
import errno
import gc
import logging
import signal
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import uvicorn
import uvloop

from backends.errors import ConfigError
from backends.system.supervision import supervised
from backends.system.terminal import Hangups
from gateway.accounts.registry import AccountRegistry
from gateway.http.access import is_loopback
from gateway.http.connections import ConnectionMonitor
from gateway.models.banner import banner
from gateway.models.catalog import Catalog
from gateway.models.manager import ModelManager
from gateway.models.reloading import Reloader
from gateway.settings import ServerSettings, Settings, addresses
from gateway.store import additions
from gateway.store.database import connect

if TYPE_CHECKING:
    from gateway.app import Gateway

log = logging.getLogger(__name__)

# After the models have stopped, how long the last error events get to reach their clients.
_FLUSH_SECONDS = 2
_ECHO_SECONDS = 0.2


class _HTTPServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are ours: uvicorn would cut streams off without an error event."""
        yield


def serve(
    settings: Settings, read_again: Callable[[], Settings] | None = None, file: Path | None = None
) -> None:
    """A reload calls `read_again`. `file` is where the settings came from, if anywhere."""
    # A thread that prepares a large request hands the interpreter back this soon.
    sys.setswitchinterval(0.001)
    # By default, building a large request sets off full collections, which stop every thread.
    gc.set_threshold(20_000)
    secret = settings.server.api_key
    with closing(connect(settings.server)) as store:
        store.check_keys()
        store.make_shrinkable()
        accounts = AccountRegistry(store, secret.get_secret_value() if secret else None)
        if settings.server.no_auth and not accounts.is_open:
            log.warning("`no_auth` is ignored, because this server has keys")
        with store.reading() as connection:
            catalog = Catalog(settings, additions.read(connection))
        reloader = Reloader(catalog, read_again or (lambda: settings), file)
        # The port comes first, so that a busy one is not discovered after a long download.
        with (
            _listen(settings.server, accounts.is_open) as listener,
            addresses.published(settings.server.home, _base_url(listener), file),
        ):
            uvloop.run(_run(catalog, reloader, listener, accounts))


def _listen(settings: ServerSettings, is_open: bool) -> socket.socket:
    host, port = settings.host.strip("[]"), settings.port
    try:
        # IPv4 first: a name like localhost should be reachable at 127.0.0.1.
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        if is_open and not (is_loopback(str(address[0])) or settings.no_auth):
            raise ConfigError(
                f"{host} can be reached from other machines: run `hearthgate keys create NAME`, "
                "pass --api-key KEY, or pass --no-auth to let anyone in"
            )
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise ConfigError(
                f"port {port} is in use on {host}; pick another with --port"
            ) from error
        raise ConfigError(f"cannot listen on {host} port {port}: {error}") from error


async def _run(
    catalog: Catalog, reloader: Reloader, listener: socket.socket, accounts: AccountRegistry
) -> None:
    settings = catalog.machine.settings
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    Hangups(on_request=reloader.begin, on_close=lambda: signals.put_nowait(None))
    recording = asyncio.create_task(accounts.ledger.run())
    loading, stop = asyncio.create_task(catalog.start()), asyncio.create_task(signals.get())
    try:
        # The first model loads meanwhile.
        gateway = await asyncio.to_thread(build, catalog, accounts, reloader)
        # What is imported lives for good, and would only lengthen each collection.
        gc.freeze()
        gc.enable()
        async with listening(gateway, listener, settings, accounts) as (server, serving):
            try:
                await asyncio.wait([loading, stop], return_when=asyncio.FIRST_COMPLETED)
                if loading.done():
                    loading.result()
                    _announce(_base_url(listener), catalog, accounts)
                    chores = gateway.batches.run, gateway.keep_sweeping, gateway.models.keep_in_step
                    await _work_until(stop, serving, *chores)
                    server.should_exit = True
                    await _drain(serving, signals, gateway.models, settings.shutdown_seconds)
            finally:
                # While clients are connected, so that their requests end with an error.
                loading.cancel()
                await catalog.close()
    finally:
        loading.cancel()
        await catalog.close()
        accounts.ledger.stop()
        await recording


def build(
    catalog: Catalog, accounts: AccountRegistry, reloader: Reloader | None = None
) -> "Gateway":
    from gateway.app import Gateway

    return Gateway(catalog.machine.settings, catalog, accounts, reloader)


def _announce(base_url: str, catalog: Catalog, accounts: AccountRegistry) -> None:
    print(banner(base_url, catalog.models.values(), has_key=not accounts.is_open), flush=True)


@asynccontextmanager
async def listening(
    gateway: "Gateway", listener: socket.socket, settings: ServerSettings, accounts: AccountRegistry
) -> AsyncIterator[tuple[uvicorn.Server, asyncio.Task[None]]]:
    monitor = ConnectionMonitor(settings.client_timeout_seconds, gateway.word_error)
    config = uvicorn.Config(
        gateway.app,
        http=monitor.protocol(),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        # Longer than clients keep an idle connection, so that they never reuse a closing one.
        timeout_keep_alive=75,
    )
    server = _HTTPServer(config)
    serving = asyncio.create_task(server.serve([listener]))
    chores = [asyncio.create_task(supervised(lambda: monitor.run(server.server_state.connections)))]
    if accounts.shared_limits:
        chores.append(asyncio.create_task(supervised(accounts.shared_limits.keep_leases)))
    try:
        yield server, serving
    finally:
        for chore in chores:
            chore.cancel()
        server.should_exit = True
        await asyncio.wait([serving], timeout=_FLUSH_SECONDS)
        # Clients that do not read are cut off, and any rows of theirs recorded.
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await asyncio.gather(*server.server_state.tasks, return_exceptions=True)


async def _work_until(
    stop: asyncio.Task[None], serving: asyncio.Task[None], *chores: Callable[[], Awaitable[None]]
) -> None:
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(supervised(chore)) for chore in chores]
        await asyncio.wait([stop, serving], return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
    if serving.done():
        # A process that no longer listens must end, so that whatever started it can see that.
        serving.result()


async def _drain(
    serving: asyncio.Task[None], signals: asyncio.Queue[None], models: ModelManager, seconds: float
) -> None:
    requests = sum(model.queue.total for model in models.catalog.machine.models)
    if running := requests + len(models.adding):
        log.warning("waiting for %d running requests; Ctrl-C again stops them", running)
    started = asyncio.get_running_loop().time()

    async def second_signal() -> None:
        # `make` passes on a signal that the whole process group has already had.
        while True:
            await signals.get()
            if asyncio.get_running_loop().time() - started > _ECHO_SECONDS:
                return

    impatient = asyncio.create_task(second_signal())
    await asyncio.wait([serving, impatient], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)


def _base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
