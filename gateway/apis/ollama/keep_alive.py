"""Loading and unloading at a client's wish, as far as that costs nobody else anything."""

import math
from typing import Literal

from backends.base import Task
from gateway.errors import GatewayError, quoted
from gateway.inference.attempt import Attempt
from gateway.inference.local import LocalExecutor
from gateway.models.managed import ManagedModel
from schemas.ollama.common import ModelRequest

# For this long after its last request, a key counts as using a model. It is Ollama's own wait.
IN_USE_SECONDS = 300


def keep_alive(attempt: Attempt, body: ModelRequest) -> None:
    """Clients send one with every request, so one that may not be followed is no error."""
    if (seconds := body.keep_alive) is not None:
        managed = attempt.find(body.model).model
        if _objection(attempt, managed, seconds) is None:
            managed.keep_for(seconds)


async def load_or_unload(
    attempt: Attempt, body: ModelRequest, task: Task | None = None
) -> Literal["load", "unload"]:
    """For a request that has nothing for the model to read."""
    managed = attempt.find(body.model).model
    if body.keep_alive != 0:
        if not managed.upstream:
            await LocalExecutor.admit(attempt, body.model, task)
        keep_alive(attempt, body)
        return "load"
    if managed.served or managed.users:
        if objection := _objection(attempt, managed, 0):
            raise objection
        if managed.users:
            managed.keep_for(0)
        else:
            await managed.unload()
    return "unload"


def _objection(attempt: Attempt, managed: ManagedModel, seconds: float) -> GatewayError | None:
    settings, is_admin = managed.settings, attempt.context.is_admin
    name, usual = quoted(managed.name), settings.idle_timeout or math.inf
    if seconds >= usual:
        message = f"Only an admin key can keep the model {name} past its `idle_timeout`."
        return None if is_admin else GatewayError(message, kind="forbidden")
    # Some clients send a time that their user never chose. None sends 0 unasked.
    if settings.preload and usual == math.inf and not (is_admin and seconds == 0):
        message = f"The model {name} is set to stay loaded, and only an admin key can unload it."
        return GatewayError(message, kind="forbidden", code="admin_key_required")
    if managed.queue.has_served_other_than(attempt.key.id, IN_USE_SECONDS):
        message = f"Another key is using the model {name}, so it stays loaded."
        return GatewayError(message, kind="conflict", code="model_busy")
    return None
