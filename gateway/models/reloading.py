"""Applies a changed settings file to a running server.

All that can be checked is checked, and all files are fetched, before anything changes.
"""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from backends.errors import BackendError, ConfigError, LoadError
from backends.pytorch.ranks import launched_rank
from backends.system.logs import configure_logging, one_line
from gateway.errors import GatewayError
from gateway.models import files
from gateway.models.catalog import Catalog
from gateway.models.managed import ManagedModel, are_alike, need_one_worker
from gateway.settings import ModelSettings, ServerSettings, Settings
from gateway.settings.loading import settings_file
from schemas.admin import Reloaded

log = logging.getLogger(__name__)

# The server's other settings need a restart.
LIVE = frozenset({
    "backend", "cors_origins", "public_metrics", "max_body_mb", "max_file_mb", "max_storage_mb",
    "heartbeat_seconds", "shutdown_seconds", "log_level", "log_format", "share_prefix_cache",
    "remember_draws", "retention_days", "memory_budget", "gpu_memory_budget",
    "unload_wait_seconds", "adapter_dir", "preset_dir", "model_dir", "image_hosts",
})  # fmt: skip
_POLL_SECONDS = 0.1


class Reloader:
    def __init__(
        self, catalog: Catalog, read: Callable[[], Settings], file: Path | None = None
    ) -> None:
        """`read` repeats the server's flags. `file` is the one that it started with, if any."""
        self._catalog, self._server = catalog, catalog.machine.settings
        self._read, self._file = read, file
        self.on_server_change: Callable[[], None] = lambda: None
        self._in_turn = asyncio.Lock()

    async def reload(self) -> Reloaded:
        """It goes on if its caller gives up, since half a reload would suit no one."""
        outcome = await asyncio.shield(self.begin())
        if isinstance(outcome, GatewayError):
            raise outcome
        return outcome

    def begin(self) -> "asyncio.Task[Reloaded | GatewayError]":
        return self._catalog.in_background(self._reload())

    async def _reload(self) -> Reloaded | GatewayError:
        while self._catalog.machine.is_starting:
            await asyncio.sleep(_POLL_SECONDS)
        async with self._in_turn:
            report = Reloaded()
            try:
                settings = await self._checked(report)
            except (ConfigError, BackendError, OSError) as error:
                message = f"The new settings are refused, and the old ones stay: {one_line(error)}"
                log.error("%s", message)
                return GatewayError(message, code="invalid_settings")
            self._apply_to_server(settings.server, report)
            await self._apply_to_models(settings.models, report)
            level = logging.WARNING if report.failed or report.needs_restart else logging.INFO
            log.log(level, "reloaded the settings: %s", "; ".join(report.lines()))
            return report

    async def _checked(self, report: Reloaded) -> Settings:
        catalog = self._catalog
        settings = await asyncio.to_thread(self._read_file)
        report.needs_restart = [*sorted(_differences(self._server, settings.server) - LIVE)]
        report.needs_restart += ["cluster"] * (settings.cluster != catalog.configured.cluster)
        if launched_rank() is not None and _sharded(settings) != _sharded(catalog.configured):
            raise ConfigError("under torchrun, a change to a sharded model needs a restart")
        for id_, model in settings.models.items():
            # An upstream's key is looked for here.
            ManagedModel(id_, model, catalog.machine)
            if _loads_now(model, catalog.models.get(id_)):
                await self._fetch(id_, model)
        return settings

    def _read_file(self) -> Settings:
        """Without its file, the server would drop every model for the default ones."""
        if self._file and settings_file(self._file) is None:
            raise ConfigError(f"{self._file} has no [server] or [models] section")
        try:
            return self._read()
        finally:
            configure_logging(self._server.log_level, self._server.log_format)

    async def _fetch(self, id_: str, model: ModelSettings) -> None:
        try:
            await files.fetch(id_, model, self._catalog.machine)
        except LoadError as error:
            raise ConfigError(f"[models.{id_}] {error}") from error

    def _apply_to_server(self, new: ServerSettings, report: Reloaded) -> None:
        """In place, since the rest of the server reads this one object."""
        report.settings = sorted(_differences(self._server, new) & LIVE)
        for name in report.settings:
            setattr(self._server, name, getattr(new, name))
        if report.settings:
            configure_logging(self._server.log_level, self._server.log_format)
            self.on_server_change()

    async def _apply_to_models(self, models: dict[str, ModelSettings], report: Reloaded) -> None:
        catalog, before = self._catalog, self._catalog.configured
        served, adapters = catalog.models, set(catalog.adapters.values())
        report.added = [id_ for id_ in models if id_ not in served]
        report.removed = [id_ for id_ in before.models if id_ not in models]
        report.changed = [
            id_
            for id_, model in models.items()
            if id_ in served and not _is_unchanged(model, served[id_], before.models.get(id_))
        ]
        settings = Settings(server=self._server, models=models, cluster=before.cluster)
        newcomers = catalog.arrange(settings, catalog.additions)
        # Their memory may be what the others are to have.
        if leaving := [task for each, task in catalog.leaving.items() if each.memory_bytes]:
            await asyncio.wait(leaving, timeout=self._server.unload_wait_seconds)
        for id_ in report.changed[:]:
            if problem := await self._change(catalog.models[id_], models[id_]):
                report.changed.remove(id_)
                report.failed[id_] = problem
        await catalog.preload(newcomers)
        report.failed |= {each.name: str(each.failure) for each in newcomers if each.failure}
        for adapter in set(catalog.adapters.values()) - adapters:
            if problem := await adapter.try_out():
                report.failed[adapter.name] = problem

    async def _change(self, managed: ManagedModel, model: ModelSettings) -> str | None:
        try:
            if not are_alike(managed.settings, model):
                await managed.change(model)
                await self._catalog.preload([managed])
        except TimeoutError:
            wait = f"{self._server.unload_wait_seconds:g} s"
            return f"its requests ran on for {wait}, so it keeps its old settings; reload again"
        except LoadError as error:
            return (
                f"{error}; it keeps its old settings" if managed.settings != model else str(error)
            )
        return None


def _differences(old: ServerSettings, new: ServerSettings) -> set[str]:
    return {name for name, value in new if value != getattr(old, name)}


def _loads_now(model: ModelSettings, current: ManagedModel | None) -> bool:
    if model.is_upstream or (current and need_one_worker(current.settings, model)):
        return False
    return model.preload or bool(current and current.served)


def _is_unchanged(model: ModelSettings, current: ManagedModel, old: ModelSettings | None) -> bool:
    return model == old and are_alike(current.settings, model)


def _sharded(settings: Settings) -> dict[str, object]:
    models = settings.models.items()
    return {id_: model.for_backend() for id_, model in models if model.tensor_parallel > 1}
