"""Finds out what a chat template can do by trying it, as its source is no sure guide."""

from collections.abc import Callable
from typing import Any

# Takes messages and tools, and gives "" if the template refuses them.
Trial = Callable[[list[dict[str, Any]], list[dict[str, Any]] | None], str]

QUESTION = {"role": "user", "content": "Is it raining?"}


def has_system_role(trial: Trial) -> bool:
    return "Be frank." in trial([{"role": "system", "content": "Be frank."}, QUESTION], None)
