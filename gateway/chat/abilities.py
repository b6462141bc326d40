"""Finds out what a chat template can do by trying it, as its source is no sure guide."""

from typing import Any, Protocol


class Trial(Protocol):
    def __call__(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None,
        /,
        **variables: Any,
    ) -> str:
        """The prompt, or "" if the template refuses.

        `variables` go to the template. `add_generation_prompt` is true unless they set it.
        """


QUESTION = {"role": "user", "content": "Is it raining?"}


def has_system_role(trial: Trial) -> bool:
    return "Be frank." in trial([{"role": "system", "content": "Be frank."}, QUESTION], None)
