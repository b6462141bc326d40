"""Puts what was added while serving together with the settings. The settings win any name."""

from collections.abc import Sequence

from gateway.errors import GatewayError, validated
from gateway.models.allowed import settings_from
from gateway.settings import AdapterSettings, ModelSettings, Settings
from gateway.store.additions import Addition


class AddedAdapter(AdapterSettings):
    # It tells an adapter from the one that it replaced, whose path may be the same.
    id: str


def merged(configured: Settings, additions: Sequence[Addition]) -> tuple[Settings, dict[str, str]]:
    """Also returns each added name that is left out, with the reason. A copy becomes an alias."""
    models = {id_: model.model_copy(deep=True) for id_, model in configured.models.items()}
    owners = {name: id_ for id_, m in models.items() for name in (id_, *m.aliases, *m.adapters)}
    left_out: dict[str, str] = {}

    def claim(name: str, owner: str) -> bool:
        if name in owners:
            left_out[name] = f"the name is taken by the model {owners[name]!r}"
            return False
        owners[name] = owner
        return True

    for each in sorted(additions, key=lambda each: each.kind != "model"):
        try:
            if each.kind == "model":
                model = settings_from(each.settings, configured.server)
                if claim(each.name, each.name):
                    aliases = dict.fromkeys(name for name in model.aliases if name != each.name)
                    model.aliases = [name for name in aliases if claim(name, each.name)]
                    models[each.name] = model
            else:
                base = _base_of(each, models)
                if claim(each.name, each.base or ""):
                    _attach(each, base)
        except GatewayError as error:
            left_out[each.name] = error.message
    return Settings(server=configured.server, models=models, cluster=configured.cluster), left_out


def adapter_settings(addition: Addition) -> AddedAdapter:
    return validated(AddedAdapter, addition.settings | {"id": addition.id})


def _base_of(addition: Addition, models: dict[str, ModelSettings]) -> ModelSettings:
    base = models.get(addition.base or "")
    if base is None or (addition.kind == "adapter" and base.is_upstream):
        raise GatewayError(f"its model {addition.base!r} does not run here")
    return base


def _attach(addition: Addition, base: ModelSettings) -> None:
    if addition.kind == "copy":
        base.aliases.append(addition.name)
    else:
        base.adapters[addition.name] = adapter_settings(addition)
