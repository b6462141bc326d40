"""Which of a chat's messages can be dropped together, when it is too long for the context."""

from collections.abc import Sequence

from gateway.chat.conversation import Message


def droppable(messages: Sequence[Message]) -> list[list[int]]:
    """Groups of positions, oldest first: whole turns, then the earlier steps of the last turn.

    A turn starts at a user message, and a step at an assistant message. Instructions, the last
    question and the last step are in no group, and a call is never parted from its result.
    """
    spoken = [at for at, message in enumerate(messages) if message.role != "system"]
    turns = _split(messages, spoken, "user")
    steps = _split(messages, turns[-1], "assistant")[1:-1] if turns else []
    return turns[:-1] + [step for step in steps if all(messages[at].role != "user" for at in step)]


def _split(messages: Sequence[Message], positions: list[int], opener: str) -> list[list[int]]:
    groups: list[list[int]] = [[]]
    # Going backwards, a result is open until the assistant message that called for it.
    has_open_result = False
    for at in reversed(positions):
        role = messages[at].role
        groups[-1].append(at)
        has_open_result = role == "tool" or (has_open_result and role != "assistant")
        if role == opener and not has_open_result:
            groups.append([])
    return [group[::-1] for group in reversed(groups) if group]
