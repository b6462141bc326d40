"""Finds out what a chat template can do by trying it, as its source is no sure guide."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Protocol

from gateway.chat.probes import DESCRIPTION, NAME, has_in_order, sample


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


_BOTH = (True, False)
QUESTION = {"role": "user", "content": "Is it raining?"}


@dataclass(frozen=True)
class Abilities:
    """Each says whether the template writes such a history whole, in order and well formed."""

    system: bool
    two_systems: bool
    late_system: bool
    system_alone: bool
    assistant_first: bool
    assistant_last: bool
    two_users: bool
    two_assistants: bool
    empty_assistant: bool
    lists_tools: bool
    calls: bool
    parallel_calls: bool
    # A result whose call is not in the message before it.
    stray_results: bool
    user_after_result: bool
    text_with_calls: bool
    # The same, once a later message has answered the user.
    text_with_old_calls: bool
    text_and_thought_with_calls: bool
    name_with_calls: bool
    # What the template writes between the start of a turn and its first call's name, if that
    # opens with a tag, before which the turn's text could stand.
    call_opening: str


def find_abilities(trial: Callable[..., str], *, uses_own_tools: bool) -> Abilities:
    """`trial` takes messages and variables."""
    probe = _Probe(trial)
    keeps, heads, opens = probe.keeps, probe.heads, probe.opens_reply
    calls = uses_own_tools and keeps("ucr", "ucrcrau")

    def with_calls(*shapes: str, **fields: str) -> bool:
        return not calls or keeps(*shapes, **fields)

    def lists(shape: str) -> bool:
        return DESCRIPTION in trial(sample(shape)[0])

    system = keeps("su") and (not probe.is_chat or (keeps("suau") and with_calls("sucr")))
    # One that reads a single message, as a template for speech does, gets the history as it is.
    as_it_is = not probe.is_chat
    first = keeps("au", "aua") and heads("au", 0) and (not system or keeps("sau", "sa", "a"))
    late = keeps("suasu", "usu", "usau") and opens("suaus", "uas") and with_calls("ucrs", "ucrsau")
    return Abilities(
        system=system,
        two_systems=first and keeps("ssu"),
        late_system=system and late,
        system_alone=opens("s") and lists("s") == lists("u"),
        assistant_first=as_it_is or (first and with_calls("cru")),
        assistant_last=as_it_is or (opens("ua") and with_calls("ucra")),
        two_users=as_it_is or heads("uauu", 3),
        two_assistants=as_it_is or (heads("uaau", 2) and with_calls("uacra")),
        empty_assistant=as_it_is or keeps("ueu"),
        lists_tools=uses_own_tools and lists("u"),
        calls=calls,
        parallel_calls=with_calls("uprr", "uprrau"),
        stray_results=uses_own_tools and keeps("ur", "uar", "uarrau", "ru") and with_calls("ucrr"),
        user_after_result=keeps("ucru" if calls else "uaru"),
        text_with_calls=with_calls("utr", "utrtr"),
        text_with_old_calls=with_calls("utrau"),
        text_and_thought_with_calls=with_calls("utr", reasoning_content="Hm."),
        name_with_calls=with_calls("ucr", name="Ann"),
        call_opening=probe.call_opening(),
    )


class _Probe:
    def __init__(self, trial: Callable[..., str]) -> None:
        self._trial = trial
        self.is_chat = self.keeps("uau")

    def keeps(self, *shapes: str, **fields: str) -> bool:
        """`fields` are added to the second message."""
        return all(has_in_order(*self._render(shape, **fields)) for shape in shapes)

    def heads(self, shape: str, at: int) -> bool:
        """Whether that message follows its role's usual heading, as far as one can tell."""
        usual = self._before("uau", "au".index(shape[at]) + 1)
        shared = _shared_start(usual[::-1], self._before(shape, at)[::-1])
        return self.keeps(shape) and any(map(str.isalpha, shared))

    def opens_reply(self, *shapes: str) -> bool:
        """Some templates open the assistant's turn only after the user's."""
        opened, closed = (self._trial(sample("u")[0], add_generation_prompt=on) for on in _BOTH)
        opening = opened.removeprefix(_shared_start(opened, closed))
        return self.keeps(*shapes) and all(self._render(s)[0].endswith(opening) for s in shapes)

    def call_opening(self) -> str:
        answer = self._before("ua", 1)
        prompt, _ = self._render("ucr")
        opening, name, _ = prompt.removeprefix(answer).partition(NAME)
        is_fixed = name and prompt.startswith(answer) and "sample" not in opening
        return opening if is_fixed and opening.lstrip().startswith(("<", "[")) else ""

    def _before(self, shape: str, at: int) -> str:
        prompt, words = self._render(shape)
        return prompt.partition(words[at])[0]

    def _render(self, shape: str, **fields: str) -> tuple[str, list[str]]:
        messages, words = sample(shape)
        if fields:
            messages[1] |= fields
        return self._trial(messages), words


def _shared_start(one: str, other: str) -> str:
    return "".join(
        a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    )
