"""Passes a body on to an upstream as it came, since an upstream speaks OpenAI's API too."""

from typing import Any

from pydantic import RootModel

from backends.base import Task
from gateway.apis.openai.replies import CHUNKS
from gateway.http.endpoint import Handler
from gateway.http.replies import Reply, Stream
from gateway.inference.attempt import Attempt
from gateway.inference.upstream.relay import Relay

Raw = RootModel[Any]
_OF_TOKEN_IDS = ("logit_bias", "stop_token_ids", "allowed_token_ids", "prompt_token_ids")


def passed_to(path: str, task: Task) -> Handler:
    async def pass_on(fields: dict[str, Any], attempt: Attempt) -> Reply:
        relay = Relay(attempt, task, path, fields)
        if not relay.streams:
            return Raw(await relay.whole())
        chunks = await relay.chunks()
        return Stream(([Raw(each)] async for each in chunks), CHUNKS)

    return pass_on


def has_token_ids(fields: dict[str, Any]) -> bool:
    lists = [given for name in ("prompt", "input") if isinstance(given := fields.get(name), list)]
    in_prompt = any(not {int, float, list}.isdisjoint(map(type, each)) for each in lists)
    return in_prompt or any(map(fields.get, _OF_TOKEN_IDS))
