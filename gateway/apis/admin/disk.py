"""GET /admin/disk"""

import asyncio
import shutil
from contextlib import suppress
from pathlib import Path

from backends.artifacts.storage import stored_files
from gateway.http.routing import CurrentCatalog, Router
from gateway.models.files import sources_of
from gateway.settings import ModelSettings
from schemas.admin import DiskUse, ModelFiles

router = Router()


@router.get("/admin/disk")
async def disk_use(catalog: CurrentCatalog) -> DiskUse:
    """What this gateway has downloaded and converted. Files that were there before do not count."""
    models = {name: each.settings for name, each in catalog.models.items()}
    return await asyncio.to_thread(_measure, models, catalog.machine.settings.home)


def _measure(models: dict[str, ModelSettings], home: Path) -> DiskUse:
    return DiskUse(
        models={name: _files_of(settings, home) for name, settings in models.items()},
        free_bytes=shutil.disk_usage(home).free,
    )


def _files_of(settings: ModelSettings, home: Path) -> ModelFiles:
    sizes = {"download": 0, "conversion": 0}
    for source in sources_of([settings]):
        # A conversion or a removal may be under way.
        with suppress(FileNotFoundError):
            for file in stored_files(source, home):
                sizes[file.kind] += file.size_bytes
    return ModelFiles(downloaded_bytes=sizes["download"], converted_bytes=sizes["conversion"])
