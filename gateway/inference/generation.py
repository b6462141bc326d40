"""What chats and text completions share: from prompts to a running job, and on to events."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from backends import base
from backends.base import Delta, Generate, Grammar, Sampling
from backends.errors import RequestError
from gateway.chat.conversation import Conversation, GenerationSettings
from gateway.chat.events import Choice, ChoiceEvent, Event, Finish, Usage
from gateway.constraints.builder import Constraint
from gateway.errors import GatewayError
from gateway.inference.attempt import Attempt
from gateway.inference.context import RequestContext
from gateway.inference.local import LocalExecutor
from gateway.inference.misses.explanation import Precedent, compare
from gateway.inference.misses.history import Prompt
from gateway.inference.misses.places import tool_hashes
from gateway.inference.overflow import anchor_for
from gateway.inference.prompts import check_token_ids
from gateway.models.served import ServedModel
from schemas.common import Dropped, Timings

# A sliding context would not end a reply, whatever `max_tokens` is.
LONGEST_REPLY = 2**20
# Tokens and their alternatives, in a reply that is held until it is whole.
MAX_LOGPROBS = 2**21


@dataclass
class Generation:
    """A reply that is under way. Its steps may be read once."""

    # The events of each step. The last step has the last Finish, and then the Usage.
    steps: AsyncIterator[Sequence[Event]]
    choices: int = 1
    # Keywords of the request's schemas that its grammar does not hold the reply to.
    unenforced: frozenset[str] = frozenset()
    has_scores: bool = False
    # 0 for an upstream, which tells only at the end.
    prompt_tokens: int = 0

    async def whole(self) -> tuple[list[Choice], Usage]:
        choices = [Choice() for _ in range(self.choices)]
        async for events in self.steps:
            for event in events:
                if isinstance(event, Usage):
                    usage = event
                else:
                    choices[event.choice].add(event)
        return choices, usage


class Parser(Protocol):
    """Reads one choice."""

    reasoning_tokens: int

    def parse(self, delta: Delta) -> list[ChoiceEvent]: ...


def build_request(
    model: ServedModel, settings: GenerationSettings, prompts: list[list[int]], **options: Any
) -> Generate:
    check_token_ids(model.info, settings.logit_bias, "logit_bias")
    check_token_ids(model.info, settings.stop_tokens, "stop_token_ids")
    sampling: dict[str, Any] = model.defaults | settings.sampling
    usual_limit, slides = sampling.pop("max_tokens", None), model.settings.overflow == "shift"
    max_tokens = usual_limit if settings.max_tokens is None else settings.max_tokens
    if settings.logprobs is not None and not settings.stream:
        most = _room_for_logprobs(settings, prompts, options.get("score_prompt", False))
        if most < (model.info.context if max_tokens is None else max_tokens):
            max_tokens = most
    return Generate(
        prompts,
        max_tokens=max_tokens and min(max_tokens, max(LONGEST_REPLY, model.info.context)),
        anchor=anchor_for(model, prompts) if slides else None,
        sampling=Sampling(**sampling, logit_bias=settings.logit_bias, seed=settings.seed),
        n=settings.n,
        stop=settings.stop,
        stop_tokens=settings.stop_tokens,
        ignore_eos=settings.ignore_eos,
        logprobs=settings.logprobs,
        # Logprobs come as they are made, since many at once would hold the event loop up.
        stream=settings.stream or settings.logprobs is not None,
        **options,
    )


async def generate(
    executor: LocalExecutor,
    request: Generate,
    constraint: Constraint | None,
    parsers: Sequence[Parser],
    dropped: Dropped,
    chat: tuple[Conversation, str] | None = None,
) -> Generation:
    """`chat` is what the prompt was made from, and the prompt's text."""
    precedent = await _find_precedent(executor.attempt, request.prompts, chat)
    if constraint:
        request = replace(
            request, grammar=constraint.source, markers=executor.model.chat.reply.markers
        )
        # Compiled first, so that a bad grammar is refused before a stream has begun.
        try:
            await executor.ask(Grammar(constraint.source, request.markers, executor.scope))
        except RequestError as error:
            raise _unenforceable(constraint, error) from error
    await executor.start(request, partial(_parse, executor.attempt.context, parsers), precedent)
    steps = _steps(executor, constraint, parsers, dropped)
    unenforced = constraint.unenforced if constraint else frozenset()
    prompt_tokens = sum(map(len, request.prompts))
    return Generation(steps, len(parsers), unenforced, request.logprobs is not None, prompt_tokens)


async def _find_precedent(
    attempt: Attempt, prompts: list[list[int]], chat: tuple[Conversation, str] | None
) -> Precedent | None:
    if len(prompts) > 1:
        return None
    conversation, text = chat or (None, "")
    tools = conversation.tools if conversation else []
    prompt = await attempt.prepare(lambda: Prompt.of(prompts[0], text, tool_hashes(tools)))
    earlier = attempt.prompts.nearest(attempt.key.id, attempt.context.model or "", prompt)
    return await attempt.prepare(partial(compare, prompt, earlier, conversation))


def _room_for_logprobs(settings: GenerationSettings, prompts: list[list[int]], echo: bool) -> int:
    """How many tokens each choice may write."""
    tokens = MAX_LOGPROBS // (settings.n * (1 + (settings.logprobs or 0)))
    if (left := tokens - echo * sum(map(len, prompts))) < len(prompts):
        message = f"The reply would have over {MAX_LOGPROBS} logprobs. Stream it, or split it."
        raise GatewayError(message, param="logprobs")
    return left // len(prompts)


async def _steps(
    executor: LocalExecutor,
    constraint: Constraint | None,
    parsers: Sequence[Parser],
    dropped: Dropped,
) -> AsyncIterator[Sequence[Event]]:
    context = executor.attempt.context
    try:
        while not (news := await executor.next()).done:
            if events := _parse(context, parsers, news.deltas):
                yield events
    except RequestError as error:
        raise _unenforceable(constraint, error) if constraint else error from None
    events = _parse(context, parsers, news.deltas)
    # The last Finish is among these events, so no caller has its reply whole before this.
    await executor.attempt.settle()
    reasoning_tokens = sum(each.reasoning_tokens for each in parsers)
    yield [*events, _usage(news.usage, reasoning_tokens, context.timings(), dropped)]


def _parse(
    context: RequestContext, parsers: Sequence[Parser], deltas: list[Delta]
) -> list[ChoiceEvent]:
    events = [event for delta in deltas for event in parsers[delta.index].parse(delta)]
    if cuts := {delta.index: delta.thought_cut for delta in deltas if delta.thought_cut}:
        for finish in (event for event in events if isinstance(event, Finish)):
            finish.thought_cut = cuts.get(finish.choice)
    if work := context.work:
        work.reasoning_tokens = sum(each.reasoning_tokens for each in parsers)
        work.finish_reasons |= {e.choice: e.reason for e in events if isinstance(e, Finish)}
    return events


def _usage(usage: base.Usage, reasoning_tokens: int, timings: Timings, dropped: Dropped) -> Usage:
    if dropped.tokens is not None:
        dropped.tokens += usage.dropped_tokens
    return Usage(
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=usage.cached_tokens,
        completion_tokens=usage.completion_tokens,
        reasoning_tokens=reasoning_tokens,
        accepted_prediction_tokens=usage.accepted_tokens,
        rejected_prediction_tokens=usage.rejected_tokens,
        timings=timings,
        dropped=dropped if dropped.messages or dropped.tokens else None,
    )


def _unenforceable(constraint: Constraint, cause: RequestError) -> GatewayError:
    message = f"`{constraint.param}` cannot be enforced: {cause}"
    return GatewayError(message, param=constraint.param, code="invalid_grammar")
