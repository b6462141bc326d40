"""Puts a conversation to an upstream as OpenAI's chat, and reads its chunks as events."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Iterator
from typing import Any

from msgspec.structs import replace

from backends.base import Candidate, TokenScore
from gateway.chat import events
from gateway.chat.conversation import Conversation, Image, Message, Text, Tool, ToolChoice
from gateway.chat.events import ChoiceEvent, Event, FinishReason
from gateway.constraints.answer import ANY_OBJECT, OutputFormat
from gateway.errors import GatewayError
from gateway.inference.attempt import Attempt
from gateway.inference.generation import Generation
from gateway.inference.images.upstream import for_upstream
from gateway.inference.upstream.estimates import estimate, prompt_of
from gateway.inference.upstream.inputs import read_grammars, with_inputs_checked
from gateway.inference.upstream.relay import Relay
from gateway.inference.upstream.replies import Json
from gateway.models.upstream_errors import broken
from schemas.common import TokenUsage
from schemas.openai.chat import ChunkChoice, TokenLogprob
from schemas.openai.tools import ToolCallDelta


async def chat_upstream(
    attempt: Attempt, name: str, conversation: Conversation, user: str
) -> Generation:
    fields = await _with_images(attempt, name, conversation) | {"user": user or None}
    grammars = await read_grammars(attempt, conversation.tools)
    context, limit = attempt.find(name).model.settings.context, conversation.settings.max_tokens
    if context and limit:
        fields["max_tokens"] = fitting_limit(
            limit, context, await estimate(attempt, prompt_of(fields))
        )
    own = {"model": name, "stream": True, "stream_options": {"include_usage": True}}
    chunks = await Relay(attempt, "generate", "/chat/completions", _given(fields) | own).chunks()
    steps = with_inputs_checked(
        attempt, name, grammars, _steps(name, chunks, conversation.settings.n)
    )
    return Generation(steps, conversation.settings.n)


async def count_upstream(attempt: Attempt, name: str, conversation: Conversation) -> int:
    """An estimate, since OpenAI's chat has no way to ask."""
    # The upstream is not called, so there is no work to stop.
    await attempt.admit(name, attempt.find(name), "", lambda: asyncio.sleep(0))
    return await estimate(attempt, prompt_of(await _with_images(attempt, name, conversation)))


def fitting_limit(limit: int, context: int, prompt: int) -> int:
    """Agents ask for 32,000 tokens of any model, and vLLM refuses a limit that does not fit.

    It is lowered and not left out, since the upstream may have more room than `context` says.
    """
    room = context - prompt
    if limit <= room or room < 2:
        return limit
    # `prompt` is only a guess.
    return room - min(prompt // 4 + 64, room // 2)


async def _with_images(attempt: Attempt, name: str, conversation: Conversation) -> Json:
    messages = await for_upstream(attempt, name, conversation.messages)
    return await attempt.prepare(lambda: _request(replace(conversation, messages=messages)))


def _request(conversation: Conversation) -> Json:
    """What was left at its default is left out, since upstreams refuse fields that they lack."""
    settings, choice = conversation.settings, conversation.tool_choice
    fields = settings.sampling | {
        "messages": list(map(_message, conversation.messages)),
        "max_tokens": settings.max_tokens,
        "n": settings.n if settings.n > 1 else None,
        "seed": settings.seed,
        "stop": settings.stop or None,
        "logit_bias": settings.logit_bias or None,
        "stop_token_ids": settings.stop_tokens or None,
        "ignore_eos": settings.ignore_eos or None,
        "reasoning_effort": conversation.reasoning_effort,
        "chat_template_kwargs": conversation.template_options or None,
        "thinking_token_budget": conversation.thinking.budget,
        "response_format": conversation.output and _response_format(conversation.output),
    }
    if conversation.continue_last:
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    if settings.logprobs is not None:
        fields |= {"logprobs": True, "top_logprobs": settings.logprobs}
    if conversation.tools or choice.mode not in ("auto", "none"):
        fields["tools"] = list(map(_tool, conversation.tools))
        fields |= {"tool_choice": _tool_choice(choice), "parallel_tool_calls": choice.parallel}
    return fields


def _message(message: Message) -> Json:
    calls = [
        _function(call.name, arguments=_as_text(call.arguments)) | {"id": call.id}
        for call in message.calls
    ]
    return _given(
        {
            "role": message.role,
            "content": _content(message) or (None if calls else ""),
            "name": message.name,
            "reasoning_content": message.reasoning,
            "tool_calls": calls or None,
            "tool_call_id": message.call_id,
        }
    )


def _content(message: Message) -> str | list[Json]:
    if not message.images:
        return message.text
    parts: list[Json] = []
    for part in message.parts:
        if isinstance(part, Image):
            # "original" is newer than most servers.
            detail = {"auto": None, "original": "high"}.get(part.detail, part.detail)
            address = _given({"url": part.url, "detail": detail})
            parts.append({"type": "image_url", "image_url": address})
        elif isinstance(part, Text) and part.text:
            parts.append({"type": "text", "text": part.text})
    return parts


def _tool(tool: Tool) -> Json:
    described = {"description": tool.description, "parameters": tool.parameters}
    return _function(tool.name, **described, strict=tool.strict)


def _tool_choice(choice: ToolChoice) -> Any:
    if choice.names is None:
        return choice.mode
    if choice.mode == "named":
        return _function(choice.names[0])
    subset = {"mode": choice.mode, "tools": list(map(_function, choice.names))}
    return {"type": "allowed_tools", "allowed_tools": subset}


def _response_format(output: OutputFormat) -> Json:
    if output.kind != "json":
        message = f"Another server runs this model, and `{output.param}` is not passed on."
        raise GatewayError(message, param=output.param, code="unsupported_parameter")
    if output.value is ANY_OBJECT:
        return {"type": "json_object"}
    named = {"name": output.name or "reply", "description": output.description or None}
    schema = named | {"schema": output.value, "strict": output.strict or None}
    return {"type": "json_schema", "json_schema": _given(schema)}


def _function(name: str, **fields: Any) -> Json:
    return {"type": "function", "function": _given({"name": name, **fields})}


def _as_text(arguments: str | Json) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _given(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


async def _steps(name: str, chunks: AsyncIterator[Json], n: int) -> AsyncIterator[list[Event]]:
    parsers = {index: _ChunkParser(name) for index in range(n)}
    finishes: dict[int, Event] = {}
    async for chunk in chunks:
        if usage := chunk.get("usage"):
            yield [*finishes.values(), _usage(TokenUsage.of(usage))]
            continue
        try:
            choices = [ChunkChoice.model_validate(each) for each in chunk.get("choices") or []]
            step: list[Event] = [e for each in choices for e in parsers[each.index].parse(each)]
        except (ValueError, KeyError, TypeError) as error:
            raise broken(name, "sent a chunk that is not a chat's") from error
        finishes |= {each.index: _finish(each) for each in choices if each.finish_reason}
        if step:
            yield step


class _ChunkParser:
    def __init__(self, name: str) -> None:
        self._name = name
        # The upstream's index and id for the call that is being written.
        self._open: tuple[int, str] | None = None

    def parse(self, choice: ChunkChoice) -> Iterator[ChoiceEvent]:
        delta = choice.delta
        if delta.reasoning_content or delta.content:
            self._open = None
        if delta.reasoning_content:
            yield events.ReasoningDelta(choice.index, delta.reasoning_content)
        if delta.content:
            scores = list(map(_score, choice.logprobs.content)) if choice.logprobs else []
            yield events.TextDelta(choice.index, delta.content, scores)
        for call in delta.tool_calls or []:
            if not isinstance(call, ToolCallDelta):
                raise broken(self._name, "called a custom tool, though it was offered none")
            yield from self._parse_call(choice.index, call)

    def _parse_call(self, choice: int, call: ToolCallDelta) -> Iterator[ChoiceEvent]:
        """Some upstreams repeat a call's name in each delta, and some give every call index 0."""
        if not (self._open and self._open == (call.index, call.id or self._open[1])):
            if not call.function.name:
                raise broken(self._name, "mixed its tool calls with each other or with text")
            self._open = call.index, call.id or f"call_{secrets.token_hex(12)}"
            yield events.CallStart(choice, self._open[1], call.function.name)
        if call.function.arguments:
            yield events.ArgumentsDelta(choice, call.function.arguments)


def _finish(choice: ChunkChoice) -> events.Finish:
    given = choice.finish_reason or "stop"
    reason: FinishReason = "tool_calls" if given == "function_call" else given
    return events.Finish(choice.index, reason, thought_cut=choice.reasoning_cut)


def _score(token: TokenLogprob) -> TokenScore:
    top = [Candidate(bytes(each.bytes), each.logprob) for each in token.top_logprobs]
    return TokenScore(bytes(token.bytes), token.logprob, top)


def _usage(usage: TokenUsage) -> events.Usage:
    return events.Usage(
        prompt_tokens=usage.input_tokens,
        cached_tokens=usage.input_tokens_details.cached_tokens,
        completion_tokens=usage.output_tokens,
        reasoning_tokens=usage.output_tokens_details.reasoning_tokens,
        estimated=bool(usage.estimated),
    )
