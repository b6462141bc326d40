"""Tools for a model whose template knows none: Hermes's syntax, in ordinary messages."""

import json
from typing import Any

from gateway.chat.formats.hermes import HERMES

Messages = list[dict[str, Any]]

GENERIC = HERMES


def describe_tools(tools: list[dict[str, Any]]) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = GENERIC.spell([("FUNCTION_NAME", {"ARGUMENT_NAME": "VALUE"})])
    return (
        f"You can call these functions:\n{listed}\n\nTo call one, write:\n{example}\n"
        "Its result comes back in <tool_response> tags. Then use the result to answer."
    )


def flatten(messages: Messages) -> Messages:
    """Calls and results as text, in roles that every template has."""
    flat: Messages = []
    names: dict[str | None, str] = {}
    follows_result = False
    for message in messages:
        role, content, calls = message["role"], message["content"], message.get("tool_calls", [])
        if role == "tool":
            name = names.get(message.get("tool_call_id")) or message.get("name")
            label = f" name={json.dumps(name, ensure_ascii=False)}" if name else ""
            content = f"<tool_response{label}>\n{content}\n</tool_response>"
            message = {"role": "user", "content": content}
        elif calls:
            names |= {call.get("id"): call["function"]["name"] for call in calls}
            spelled = GENERIC.spell(
                [(c["function"]["name"], c["function"]["arguments"]) for c in calls]
            )
            message = {"role": role, "content": f"{content}\n{spelled}" if content else spelled}
        # Many templates insist that the user and the assistant take turns.
        if (
            message["role"] == "user"
            and flat
            and flat[-1]["role"] == "user"
            and (role == "tool" or follows_result)
        ):
            flat[-1] = flat[-1] | {"content": f"{flat[-1]['content']}\n{message['content']}"}
        else:
            flat.append(message)
        follows_result = role == "tool"
    return flat
