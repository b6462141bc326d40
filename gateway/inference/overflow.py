"""Fits a prompt into the context, as the model's `overflow` setting says."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from backends.base import Image
from gateway.chat.conversation import Conversation, GenerationSettings
from gateway.chat.plan import ChatPlan, plan_chat
from gateway.chat.turns import droppable
from gateway.errors import ContextError
from gateway.inference.images.local import PromptImages, Span
from gateway.inference.local import LocalExecutor
from gateway.inference.prompts import check_characters, most_characters
from gateway.models.served import ServedModel
from schemas.common import Dropped


@dataclass(frozen=True)
class _Reading:
    plan: ChatPlan
    # None if it is too long to be worth counting.
    tokens: list[int] | None
    spans: list[Span] = field(default_factory=list)
    refusal: ContextError | None = None


class FittedChat(NamedTuple):
    # As it was given, with text in the place of its images.
    conversation: Conversation
    plan: ChatPlan
    tokens: list[int]
    images: list[Image]
    dropped: Dropped


def anchor_for(model: ServedModel, prompts: list[list[int]]) -> int:
    """By default the prompt's opening, which is where the instructions are."""
    if model.settings.anchor_tokens is not None:
        return model.settings.anchor_tokens
    return min(model.info.context // 4, max(map(len, prompts)))


async def fit_chat(executor: LocalExecutor, conversation: Conversation) -> FittedChat:
    """The prompt is still too long if nothing more could go."""
    model, dropped, images = executor.model, Dropped(), PromptImages(executor)
    conversation = replace(conversation, messages=await images.with_marks(conversation.messages))
    truncate = conversation.truncate or model.settings.overflow != "error"
    if not truncate:
        check_characters(
            model.info, sum(len(each.text) for each in conversation.messages), "messages"
        )
    reading = whole = await _read(executor, images, conversation)
    if truncate and not _fits(reading, _room(model, conversation.settings)):
        reading, dropped.messages = await _drop_turns(executor, images, conversation, whole)
    # Tools and schemas are part of the prompt too.
    check_characters(model.info, len(reading.plan.prompt), "messages")
    if reading.refusal:
        raise reading.refusal
    assert reading.tokens is not None
    tokens, spans = reading.tokens, reading.spans
    if model.settings.overflow == "shift":
        tokens, spans = _cut(model, conversation.settings, tokens, spans)
    dropped.tokens = None if whole.tokens is None else len(whole.tokens) - len(tokens)
    kept = list(dict.fromkeys(span.image for span in spans))
    return FittedChat(conversation, reading.plan, tokens, kept, dropped)


def fit_texts(
    model: ServedModel, settings: GenerationSettings, prompts: list[list[int]]
) -> tuple[list[list[int]], Dropped]:
    """Text has no turns, so it loses the tokens that follow the anchor."""
    room, anchor = _room(model, settings), anchor_for(model, prompts)
    if model.settings.overflow == "error":
        return prompts, Dropped()
    anchor = min(anchor, room - 1)
    cut = [p if len(p) <= room else p[:anchor] + p[anchor - room :] for p in prompts]
    return cut, Dropped(tokens=sum(map(len, prompts)) - sum(map(len, cut)))


def _cut(
    model: ServedModel, settings: GenerationSettings, tokens: list[int], spans: list[Span]
) -> tuple[list[int], list[Span]]:
    """As `fit_texts` does, but an image goes whole or not at all."""
    if len(tokens) <= (room := _room(model, settings)):
        return tokens, spans
    start = min(anchor_for(model, [tokens]), room - 1)
    start = next((span.start for span in spans if span.start < start < span.end), start)
    end = len(tokens) - room + start
    end = next((span.end for span in spans if span.start < end < span.end), end)
    return tokens[:start] + tokens[end:], [s for s in spans if not start <= s.start < end]


def _room(model: ServedModel, settings: GenerationSettings) -> int:
    """For the prompt. One that only just fitted would leave a reply nothing."""
    context = model.info.context
    if model.settings.overflow == "shift":
        return context - 1
    wanted = settings.max_tokens or model.settings.defaults.max_tokens or context // 4
    return context - min(wanted, context // 2)


async def _drop_turns(
    executor: LocalExecutor, images: PromptImages, conversation: Conversation, whole: _Reading
) -> tuple[_Reading, int]:
    """As few groups as will do, found by halving. If none will, all of them."""
    groups = droppable(conversation.messages[: -1 if conversation.ends_with_aside else None])
    room = _room(executor.model, conversation.settings)
    best, too_few, enough = (whole, 0), 0, len(groups) + 1
    while enough - too_few > 1:
        count = (too_few + enough) // 2
        gone = {at for group in groups[:count] for at in group}
        kept = [message for at, message in enumerate(conversation.messages) if at not in gone]
        reading = await _read(executor, images, replace(conversation, messages=kept))
        if _fits(reading, room) or count == len(groups):
            best, enough = (reading, len(gone)), count
        else:
            too_few = count
    return best


async def _read(
    executor: LocalExecutor, images: PromptImages, conversation: Conversation
) -> _Reading:
    is_simple = not (conversation.tools or conversation.output or conversation.template_options)
    work = partial(plan_chat, executor.model.chat, conversation)
    plan = await executor.attempt.prepare(work, is_simple=is_simple)
    if len(plan.prompt) > most_characters(executor.model.info):
        return _Reading(plan, None)
    try:
        return _Reading(plan, *await images.tokenize(plan.prompt))
    except ContextError as refusal:
        return _Reading(plan, None, refusal=refusal)


def _fits(reading: _Reading, room: int) -> bool:
    return reading.tokens is not None and len(reading.tokens) <= room
