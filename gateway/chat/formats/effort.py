"""Says `reasoning_effort` to a template in its own words."""

import re
from dataclasses import dataclass
from typing import Any

from gateway.chat.abilities import QUESTION, Trial

# The variables with which templates turn thinking on and off, and their values for each.
_SWITCHES: dict[str, tuple[Any, Any]] = {
    "enable_thinking": (True, False),
    "thinking": (True, False),
    "thinking_mode": ("enabled", "disabled"),
    "thinking_budget": (-1, 0),
    "disable_reasoning": (False, True),
}
_LEVEL_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
# For each level, those that may stand in for it, the nearest first.
_NEAREST = {
    "none": ("none", "no_think", "minimal", "low"),
    "minimal": ("minimal", "low", "medium", "high"),
    "low": ("low", "minimal", "medium", "high"),
    "medium": ("medium", "high", "low"),
    "high": ("high", "xhigh", "max", "medium"),
    "xhigh": ("xhigh", "max", "high", "medium"),
    "max": ("max", "xhigh", "high", "medium"),
}
# A template that only repeats the word that it is given was trained on these.
_USUAL = ("low", "medium", "high")


@dataclass(frozen=True)
class Effort:
    switch: str = "enable_thinking"
    variable: str = "reasoning_effort"
    # The levels that the template takes.
    levels: frozenset[str] = frozenset()

    def variables(self, level: str | None, options: dict[str, Any]) -> dict[str, Any]:
        """For the template. The caller's own `options` win, and `enable_thinking` works for all."""
        chosen: dict[str, Any] = {}
        if level:
            nearest = (each for each in _NEAREST.get(level, ()) if each in self.levels)
            chosen = {"enable_thinking": level != "none", self.variable: next(nearest, level)}
        if isinstance(is_on := (chosen | options).get("enable_thinking"), bool):
            chosen[self.switch] = _SWITCHES[self.switch][not is_on]
        return chosen | options


def find_effort(source: str, trial: Trial) -> Effort:
    def prompt(**variables: Any) -> str:
        return trial([QUESTION], None, **variables)

    def switches(name: str) -> bool:
        on, off = (prompt(**{name: value}) for value in _SWITCHES[name])
        return bool(on and off) and on != off

    switch = next((name for name in _SWITCHES if name in source and switches(name)), Effort.switch)
    variable = next((name for name in _LEVEL_VARIABLES if name in source), None)
    if variable is None:
        return Effort(switch)
    named = {*_USUAL, *re.findall(r"""(?<=['"])\w+(?=['"])""", source)}
    levels = {level for nearest in _NEAREST.values() for level in nearest} & named
    return Effort(switch, variable, frozenset(e for e in levels if prompt(**{variable: e})))
