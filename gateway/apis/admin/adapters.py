"""POST /v1/load_lora_adapter and /v1/unload_lora_adapter"""

import asyncio
from pathlib import Path

from backends.artifacts.adapters import PEFT_CONFIG, locate_adapter
from backends.errors import LoadError, RequestError
from backends.system.files import read_json
from gateway.apis.admin.models import loaded
from gateway.apis.openai.models import card
from gateway.errors import GatewayError, quoted
from gateway.http.routing import CurrentManager, Router
from gateway.models.adapters import NamedAdapter
from gateway.models.catalog import Catalog, Target
from gateway.models.managed import ManagedModel
from gateway.models.merging import adapter_settings
from gateway.store import additions
from schemas.admin import LoadAdapter, UnloadAdapter
from schemas.openai.models import Model

router = Router()


@router.post("/v1/load_lora_adapter")
async def load_lora_adapter(body: LoadAdapter, manager: CurrentManager) -> Model:
    """It is then a model named `lora_name` until it is unloaded, through any restart."""
    catalog = manager.catalog
    name, folder = body.lora_name, catalog.machine.settings.adapter_folder
    catalog.check_adapter_name(name, may_replace=body.load_inplace)
    try:
        trained_on = await asyncio.to_thread(_trained_on, folder, body.lora_path)
    except LoadError as error:
        raise _refusal(body, error) from error
    base = catalog.find(body.model).model if body.model else _likely_base(catalog, trained_on)
    row = additions.new(name, "adapter", {"path": body.lora_path, "scale": body.scale}, base.name)
    adapter = NamedAdapter(name, base, folder, adapter_settings(row))
    async with loaded(base) as served:
        try:
            await served.load_adapter(adapter.spec)
            # Another call may have taken the name meanwhile.
            catalog.check_adapter_name(name, may_replace=body.load_inplace)
            await manager.add_adapter(row, adapter, body.load_inplace)
        except RequestError as error:
            raise _refusal(body, error) from error
        finally:
            if catalog.adapters.get(name) is not adapter:
                adapter.release()
    return await card(Target(name, base, adapter), name)


@router.post("/v1/unload_lora_adapter")
async def unload_lora_adapter(body: UnloadAdapter, manager: CurrentManager) -> Model:
    """Its running requests finish."""
    if (adapter := manager.catalog.adapters.get(body.lora_name)) is None:
        message = f"There is no adapter {quoted(body.lora_name)}."
        raise GatewayError(message, kind="not_found", param="lora_name", code="model_not_found")
    await manager.remove_adapter(adapter.name)
    unloaded = await card(Target(adapter.name, adapter.base, adapter), adapter.name)
    return unloaded.model_copy(update={"state": "unloaded"})


def _trained_on(folder: Path, path: str) -> str:
    found = locate_adapter(str(folder), path)
    config = read_json(found / PEFT_CONFIG) if found.is_dir() else {}
    return str(config.get("base_model_name_or_path")) if isinstance(config, dict) else ""


def _likely_base(catalog: Catalog, trained_on: str) -> ManagedModel:
    able = [
        each for each in catalog.permitted(None) if not each.adapter and each.may_serve("generate")
    ]
    able = [each for each in able if not each.model.upstream]
    named = [each for each in able if each.model.settings.parsed_source.location == trained_on]
    if len(named or able) != 1:
        choices = ", ".join(each.id for each in able) or "a model that generates"
        raise GatewayError(f"Send `model`, to say which is the base: {choices}.", param="model")
    return (named or able)[0].model


def _refusal(body: LoadAdapter, cause: Exception) -> GatewayError:
    message = f"The adapter {quoted(body.lora_path)} cannot be loaded: {cause}."
    return GatewayError(message, param="lora_path", code="invalid_adapter")
