"""What the settings, the store and the disk say of models, for commands that have no server."""

import asyncio
from collections.abc import Iterable

from backends.artifacts import storage
from backends.artifacts.sources import Source
from backends.errors import ConfigError
from gateway.cli.common import open_store
from gateway.cli.tables import Row
from gateway.errors import GatewayError
from gateway.models import files
from gateway.models.catalog import Catalog
from gateway.models.merging import merged
from gateway.settings import ModelSettings, Settings
from gateway.store import additions
from gateway.store.additions import Addition
from gateway.store.database import FILE_NAME


def read_additions(settings: Settings) -> list[Addition]:
    if not (settings.server.database or (settings.server.home / FILE_NAME).exists()):
        return []
    with open_store(settings, create=True) as store, store.reading() as connection:
        return additions.read(connection)


def with_additions(settings: Settings) -> Settings:
    return merged(settings, read_additions(settings))[0]


def status(settings: Settings) -> Row:
    """As GET /admin/models would give it."""
    from gateway.apis.admin.models import status_of

    async def describe() -> list[Row]:
        states = await asyncio.gather(*(status_of(catalog, m) for m in catalog.models.values()))
        await catalog.close()
        return [each.model_dump(mode="json") for each in states]

    catalog = _catalog(settings)
    return {"data": asyncio.run(describe()), "adding": [], "not_served": catalog.not_served}


def model_status(settings: Settings, name: str) -> Row:
    """`name` may also be a source that is on this disk."""
    offered = with_additions(settings)
    if (id_ := offered.ids_by_name.get(name)) is None:
        source = _stored_as(settings, name) or Source.parse(name)
        if not (source.path.exists() or storage.stored_files(source, settings.server.home)):
            raise _unknown(name)
        id_, models = source.name, {source.name: ModelSettings(source=str(source))}
        settings = Settings(server=settings.server, models=models)
    models_there: list[Row] = status(settings)["data"]
    return next(each for each in models_there if each["id"] == id_)


def unused_sources(settings: Settings, served: list[Row]) -> dict[str, int]:
    """Each that takes room on this disk and that no model names, with its size."""
    home, used = settings.server.home, set(map(str, files.sources_of(_settings_of(served))))
    return {
        str(source): sum(file.size_bytes for file in storage.stored_files(source, home))
        for source in storage.stored_sources(home)
        if str(source) not in used
    }


def unused_source(settings: Settings, name: str, served: list[Row]) -> Source | None:
    source = _stored_as(settings, name)
    return source if source and str(source) in unused_sources(settings, served) else None


def free(settings: Settings, source: Source, served: list[Row], with_files: bool) -> int:
    return _free(settings, [source], _settings_of(served), with_files)


def remove(settings: Settings, name: str, with_files: bool) -> tuple[int, str]:
    """The bytes freed, and what became of it."""
    catalog = _catalog(settings)
    before = {id_: managed.settings for id_, managed in catalog.models.items()}
    try:
        name = catalog.addition_named(name)
    except GatewayError as error:
        if error.code != "model_configured" or (target := catalog.find(name)).adapter:
            raise (_unknown(name) if error.kind == "not_found" else ConfigError(error)) from error
        sources = files.sources_of([before.pop(target.id)])
        freed = _free(settings, sources, before.values(), with_files)
        return freed, "stays in the settings, and is fetched again when it is next served"
    with open_store(settings) as store, store.writing() as connection:
        additions.remove(connection, name, name not in settings.models)
    sources = files.sources_of([before[name]] if name in before else [])
    return _free(settings, sources, with_additions(settings).models.values(), with_files), "removed"


def _catalog(settings: Settings) -> Catalog:
    # An upstream's key may be only in the server's environment.
    models = {k: m.model_copy(update={"api_key_env": None}) for k, m in settings.models.items()}
    return Catalog(Settings(server=settings.server, models=models), read_additions(settings))


def _free(
    settings: Settings, sources: list[Source], others: Iterable[ModelSettings], with_files: bool
) -> int:
    return files.free(sources, others, settings.server.home) if with_files else 0


def _stored_as(settings: Settings, name: str) -> Source | None:
    """The one stored source that `name` is, whole or without its quantisation."""
    stored, wanted = storage.stored_sources(settings.server.home), Source.parse(name)
    places = (wanted.location, str(wanted.path.resolve()))
    alike = [each for each in stored if each.location in places]
    found = [each for each in alike if each.quant == wanted.quant] or alike * (not wanted.quant)
    if len(choices := sorted(set(map(str, found)))) > 1:
        raise ConfigError(f"{name!r} could be any of {', '.join(choices)}; name one")
    return found[0] if found else None


def _settings_of(served: list[Row]) -> list[ModelSettings]:
    """Enough of them to tell which files they use."""
    return [
        ModelSettings(
            source=each["source"],
            quantize=each["settings"].get("quantize"),
            draft_model=each["settings"].get("draft_model"),
        )
        for each in served
    ]


def _unknown(name: str) -> ConfigError:
    return ConfigError(f"there is no model {name!r} here; `hearthgate list` shows those that are")
