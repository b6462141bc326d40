"""The server and the model that a client is to use."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

KEY_VARIABLE = "HEARTHGATE_API_KEY"
# Given no key at all, a client would ask for a login, or send the one that it has.
NO_KEY = "none"


@dataclass(frozen=True)
class Connection:
    # Without /v1.
    url: str
    model: str
    # The context of each model that can chat, where the server knows it.
    contexts: dict[str, int | None]
    needs_key: bool = False
    # The client's own variables, where they are known.
    environment: Mapping[str, str] = field(default_factory=dict)
    # The models that take images.
    seeing: frozenset[str] = frozenset()

    @property
    def context(self) -> int | None:
        return self.contexts[self.model]

    @property
    def shell_key(self) -> str:
        """The key is named and not shown, since the text gets pasted and saved."""
        return f"${{{KEY_VARIABLE}:?set it to your key}}" if self.needs_key else NO_KEY


def seeing_models(cards: Iterable[Mapping[str, Any]]) -> frozenset[str]:
    return frozenset(card["id"] for card in cards if "vision" in card.get("capabilities", ()))


def chat_contexts(cards: Iterable[Mapping[str, Any]]) -> dict[str, int | None]:
    """From the model list. Last come those that are not downloaded, of which nothing is known."""
    able = [
        card for card in cards if "chat" in card.get("capabilities", ()) or not card.get("task")
    ]
    able.sort(key=lambda card: not card.get("task"))
    return {card["id"]: card.get("context") for card in able}
