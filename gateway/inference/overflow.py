"""Fits a prompt into the context, as the model's `overflow` setting says."""

from dataclasses import dataclass

from gateway.chat.plan import ChatPlan, plan_chat
from gateway.chat.turns import droppable
from gateway.inference.attempt import Call
from gateway.inference.prompts import check_characters, most_characters, tokenize
from gateway.models.served import ServedModel
from schemas.openai.chat import ChatPrompt, ChatRequest
from schemas.openai.generation import Dropped, GenerationRequest

_COSTLY_FIELDS = ChatPrompt.model_fields.keys() - {"messages"}


@dataclass(frozen=True)
class _Reading:
    plan: ChatPlan
    # None if the text is too long to be worth counting.
    tokens: list[int] | None


def anchor_for(model: ServedModel, prompts: list[list[int]]) -> int:
    """By default the prompt's opening, which is where the instructions are."""
    if model.settings.anchor_tokens is not None:
        return model.settings.anchor_tokens
    return min(model.info.context // 4, max(map(len, prompts)))


async def fit_chat(
    call: Call, body: ChatRequest, *, truncate: bool = False
) -> tuple[ChatPlan, list[int], Dropped]:
    """The prompt is still too long if nothing more could go."""
    model, dropped = call.model, Dropped()
    truncate = truncate or model.settings.overflow != "error"
    if not truncate:
        check_characters(model.info, sum(len(each.text) for each in body.messages), "messages")
    reading = whole = await _read(call, body)
    if truncate and not _fits(reading, _room(model, body)):
        reading, dropped.messages = await _drop_turns(call, body, whole)
    # Tools and schemas are part of the prompt too.
    check_characters(model.info, len(reading.plan.prompt), "messages")
    assert reading.tokens is not None
    tokens = reading.tokens
    if model.settings.overflow == "shift":
        [tokens], _ = fit_texts(model, body, [tokens])
    dropped.tokens = None if whole.tokens is None else len(whole.tokens) - len(tokens)
    return reading.plan, tokens, dropped


def fit_texts(
    model: ServedModel, body: GenerationRequest, prompts: list[list[int]]
) -> tuple[list[list[int]], Dropped]:
    """Text has no turns, so it loses the tokens that follow the anchor."""
    room, anchor = _room(model, body), anchor_for(model, prompts)
    if model.settings.overflow == "error":
        return prompts, Dropped()
    anchor = min(anchor, room - 1)
    cut = [p if len(p) <= room else p[:anchor] + p[anchor - room :] for p in prompts]
    return cut, Dropped(tokens=sum(map(len, prompts)) - sum(map(len, cut)))


def _room(model: ServedModel, body: GenerationRequest) -> int:
    """For the prompt. One that only just fitted would leave a reply nothing."""
    context = model.info.context
    if model.settings.overflow == "shift":
        return context - 1
    wanted = body.max_tokens or model.settings.defaults.max_tokens or context // 4
    return context - min(wanted, context // 2)


async def _drop_turns(call: Call, body: ChatRequest, whole: _Reading) -> tuple[_Reading, int]:
    """As few groups as will do, found by halving. If none will, all of them."""
    groups, room = droppable(body.messages), _room(call.model, body)
    best, too_few, enough = (whole, 0), 0, len(groups) + 1
    while enough - too_few > 1:
        count = (too_few + enough) // 2
        gone = {at for group in groups[:count] for at in group}
        kept = [message for at, message in enumerate(body.messages) if at not in gone]
        reading = await _read(call, body.model_copy(update={"messages": kept}))
        if _fits(reading, room) or count == len(groups):
            best, enough = (reading, len(gone)), count
        else:
            too_few = count
    return best


async def _read(call: Call, body: ChatRequest) -> _Reading:
    is_simple = body.model_fields_set.isdisjoint(_COSTLY_FIELDS)
    plan = await call.prepare(lambda: plan_chat(call.model.chat, body), is_simple=is_simple)
    if len(plan.prompt) > most_characters(call.model.info):
        return _Reading(plan, None)
    return _Reading(plan, (await tokenize(call, [plan.prompt], add_special=False))[0])


def _fits(reading: _Reading, room: int) -> bool:
    return reading.tokens is not None and len(reading.tokens) <= room
