"""Continues raw prompts, with no chat template."""

from typing import Any

from msgspec import Struct

from backends.base import Delta, Detokenize, Image
from gateway.chat.conversation import GenerationSettings, Message, Part
from gateway.chat.events import ChoiceEvent, Finish, PromptEcho, TextDelta
from gateway.constraints.answer import OutputFormat, text_constraint
from gateway.errors import GatewayError
from gateway.inference.attempt import Attempt
from gateway.inference.generation import Generation, build_request, generate
from gateway.inference.images.local import PromptImages
from gateway.inference.local import LocalExecutor
from gateway.inference.overflow import fit_texts
from gateway.inference.prompts import (
    check_characters,
    check_prompts,
    empty_prompt,
    most_characters,
    verbatim,
)
from schemas.common import Dropped

MAX_CHOICES = 2048
# The suffix is repeated for every prompt, so the size of the body does not bound this.
MAX_SUFFIX_CHARACTERS = 2**24


class TextRequest(Struct, kw_only=True):
    # All strings, or all lists of token ids.
    prompts: list[Any]
    settings: GenerationSettings
    output: OutputFormat | None = None
    # The text after the gap, for a model that can fill one in.
    suffix: str = ""
    echo: bool = False
    score_prompt: bool = False
    # The text goes on to the end of the token that completes a stop.
    keep_stop: bool = False
    # Read only this many tokens at the end of each prompt.
    keep_last: int | None = None
    # If it has any, the one prompt again, as texts and images.
    parts: list[Part] = []


async def complete(
    attempt: Attempt, name: str | None, asked: TextRequest, user: str = ""
) -> Generation:
    """Choice `p * n + i` is sample `i` of prompt `p`."""
    executor = await LocalExecutor.admit(attempt, name, "generate", user)
    model, settings, output = executor.model, asked.settings, asked.output
    if len(asked.prompts) * settings.n > MAX_CHOICES:
        message = f"{len(asked.prompts)} prompts with `n` = {settings.n} make over {MAX_CHOICES}"
        raise GatewayError(f"{message} choices. Split the request.", param="prompt")
    is_text = isinstance(asked.prompts[0], str)
    if asked.suffix and not is_text:
        raise GatewayError("`suffix` needs the prompt as text, not as token ids.", param="suffix")
    prompts, images, dropped = asked.prompts, list[Image](), Dropped()
    if asked.parts:
        prompts, images = await _tokenize_with_images(executor, asked.parts)
    elif is_text:
        prompts = await _tokenize(executor, asked)
    # An echo and a fill-in both need their prompt whole, and no image may be cut.
    if not (asked.echo or asked.suffix or images):
        prompts, dropped = fit_texts(model, settings, prompts)
    reply = 0 if settings.max_tokens == 0 else 1
    check_prompts(model.info, prompts, "prompt", reply, has_images=bool(images))
    echoes = [""] * len(prompts)
    if asked.echo:
        echoes = asked.prompts if is_text else (await executor.ask(Detokenize(prompts))).texts
    request = build_request(
        model,
        settings,
        prompts,
        score_prompt=asked.score_prompt,
        keep_stop=asked.keep_stop,
        images=images,
    )
    constraint = None
    if output:
        constraint = await attempt.prepare(lambda: text_constraint(output), is_simple=False)
    parsers = [_TextParser(echo) for echo in echoes for _ in range(settings.n)]
    return await generate(executor, request, constraint, parsers, dropped)


async def _tokenize(executor: LocalExecutor, asked: TextRequest) -> list[list[int]]:
    info, texts, suffix, last = executor.model.info, asked.prompts, asked.suffix, asked.keep_last
    texts = [text[-most_characters(info) :] for text in texts] if last else texts
    check_characters(info, max(map(len, texts)) + len(suffix), "prompt")
    if suffix:
        return await _tokenize_around_gap(executor, texts, suffix)
    if not all(texts):
        raise empty_prompt("prompt")
    prompts = await executor.tokenize(texts, verbatim, add_special=True)
    return [tokens[-last:] for tokens in prompts] if last else prompts


async def _tokenize_with_images(
    executor: LocalExecutor, parts: list[Part]
) -> tuple[list[list[int]], list[Image]]:
    images = PromptImages(executor)
    [message] = await images.with_marks([Message("user", parts)])
    check_characters(executor.model.info, len(message.text), "prompt")
    text = await executor.attempt.prepare(lambda: verbatim(message.text))
    [opening] = await executor.tokenize([""], add_special=True)
    tokens, _ = await images.tokenize(text)
    return [opening + tokens], images.all


async def _tokenize_around_gap(
    executor: LocalExecutor, texts: list[str], suffix: str
) -> list[list[int]]:
    escape, markers = executor.model.escaper.escape, executor.model.info.vocabulary.fill_in
    if markers is None:
        message = "`suffix` is not supported: this model has no fill-in-the-middle tokens."
        raise GatewayError(message, param="suffix", code="unsupported_parameter")
    if len(texts) * len(suffix) > MAX_SUFFIX_CHARACTERS:
        message = f"`suffix` times the prompts is over {MAX_SUFFIX_CHARACTERS} characters."
        raise GatewayError(f"{message} Split the request.", param="suffix")
    before, ending = markers[0], markers[1] + escape(suffix) + markers[2]
    return await executor.tokenize(
        texts, lambda text: before + escape(text) + ending, add_special=True
    )


class _TextParser:
    reasoning_tokens = 0

    def __init__(self, echo: str) -> None:
        self._echo = echo

    def parse(self, delta: Delta) -> list[ChoiceEvent]:
        events: list[ChoiceEvent] = []
        if self._echo or delta.prompt_scores:
            events.append(PromptEcho(delta.index, self._echo, delta.prompt_scores))
            self._echo = ""
        if delta.text or delta.scores:
            events.append(TextDelta(delta.index, delta.text, delta.scores))
        if delta.finish_reason:
            events.append(Finish(delta.index, delta.finish_reason, delta.stop))
        return events
