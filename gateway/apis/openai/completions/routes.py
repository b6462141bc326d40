"""POST /v1/completions"""

import codecs
from typing import Any

from fastapi import Response

from backends.base import Delta, Detokenize, TokenScore
from gateway.apis.openai.replies import Reply, token_text
from gateway.constraints.answer import text_constraint
from gateway.errors import APIError
from gateway.http.routing import also_streams, new_router
from gateway.inference.attempt import Call, CurrentCall
from gateway.inference.generation import build_request, respond, start
from gateway.inference.overflow import fit_texts
from gateway.inference.prompts import (
    check_characters,
    check_prompts,
    empty_prompt,
    tokenize_escaped,
    verbatim,
)
from schemas.common import as_batch
from schemas.openai.completions import (
    Completion,
    CompletionChoice,
    CompletionLogprobs,
    CompletionRequest,
)
from schemas.openai.constraints import ConstraintFields
from schemas.openai.generation import Dropped

MAX_CHOICES = 2048
# The suffix is repeated for every prompt, so the size of the body does not bound this.
MAX_SUFFIX_CHARACTERS = 2**24

router = new_router("any key")


@router.post("/v1/completions", response_model=Completion, responses=also_streams("Completion"))
async def create_completion(body: CompletionRequest, call: CurrentCall) -> Response:
    model = await call.admit(body.model, "generate", body.end_user)
    given = as_batch(body.prompt)
    if len(given) * body.n > MAX_CHOICES:
        message = f"{len(given)} prompts with `n` = {body.n} make over {MAX_CHOICES} choices."
        raise APIError(f"{message} Split the request.", param="prompt")
    is_text = isinstance(given[0], str)
    if body.suffix and not is_text:
        raise APIError("`suffix` needs the prompt as text, not as token ids.", param="suffix")
    prompts = await _tokenize(call, given, body.suffix) if is_text else given
    # An echo and a fill-in both need their prompt whole.
    is_whole = body.echo or body.suffix
    prompts, dropped = (prompts, Dropped()) if is_whole else fit_texts(model, body, prompts)
    check_prompts(model.info, prompts, "prompt", reply=0 if body.max_tokens == 0 else 1)
    echoes = [""] * len(given)
    if body.echo:
        echoes = given if is_text else (await call.ask(Detokenize(prompts))).texts
    score_prompt = body.echo and body.logprobs is not None
    request = build_request(model, body, prompts, logprobs=body.logprobs, score_prompt=score_prompt)
    writers = [
        _ChoiceWriter(echo, body.logprobs is not None) for echo in echoes for _ in range(body.n)
    ]
    is_simple = body.model_fields_set.isdisjoint(ConstraintFields.model_fields)
    constraint = await call.prepare(lambda: text_constraint(body), is_simple=is_simple)
    headers = await start(call, request, constraint)
    reply = Reply(call, _CompletionDialect(writers), body.model, len(writers), dropped)
    return await respond(call, body, reply, headers)


async def _tokenize(call: Call, texts: list[str], suffix: str) -> list[list[int]]:
    info, escape = call.model.info, call.model.escaper.escape
    check_characters(info, max(map(len, texts)) + len(suffix), "prompt")
    if not suffix:
        if not all(texts):
            raise empty_prompt("prompt")
        return await tokenize_escaped(call, verbatim, texts)
    if info.vocabulary.fill_in is None:
        message = "`suffix` is not supported: this model has no fill-in-the-middle tokens."
        raise APIError(message, param="suffix", code="unsupported_parameter")
    if len(texts) * len(suffix) > MAX_SUFFIX_CHARACTERS:
        message = f"`suffix` times the prompts is over {MAX_SUFFIX_CHARACTERS} characters."
        raise APIError(f"{message} Split the request.", param="suffix")
    before, after, middle = info.vocabulary.fill_in
    ending = after + escape(suffix) + middle
    return await tokenize_escaped(call, lambda text: before + escape(text) + ending, texts)


class _ChoiceWriter:
    """Words one choice's deltas in order, keeping count of where in its text they fall."""

    def __init__(self, echo: str, wants_logprobs: bool) -> None:
        self._echo = echo
        self._wants_logprobs = wants_logprobs
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._position = 0

    def write(self, delta: Delta) -> CompletionChoice:
        # A heartbeat must not carry the echo away from the prompt's logprobs.
        is_heartbeat = delta == Delta(delta.index)
        echo, self._echo = ("", self._echo) if is_heartbeat else (self._echo, "")
        return CompletionChoice(
            index=delta.index,
            text=echo + delta.text,
            logprobs=self._logprobs(delta, echo) if self._wants_logprobs else None,
            finish_reason=delta.finish_reason,
        )

    def _logprobs(self, delta: Delta, echo: str) -> CompletionLogprobs:
        offsets = list(map(self._advance, delta.prompt_scores))
        if offsets:
            # The tokenizer may have put a BOS or a space before the text that is echoed.
            added, self._position = self._position - len(echo), len(echo)
            offsets = [max(0, offset - max(0, added)) for offset in offsets]
        scores = delta.prompt_scores + delta.scores
        return CompletionLogprobs(
            tokens=[token_text(score.piece) for score in scores],
            token_logprobs=[score.logprob for score in scores],
            top_logprobs=list(map(_alternatives, scores)),
            text_offset=offsets + list(map(self._advance, delta.scores)),
        )

    def _advance(self, score: TokenScore) -> int:
        start = self._position
        self._position += len(self._decoder.decode(score.piece)) if score.shown else 0
        return start


def _alternatives(score: TokenScore) -> dict[str, float] | None:
    """The likeliest tokens and, as OpenAI gives it, the token itself."""
    if score.logprob is None:
        return None
    alternatives: dict[str, float] = {}
    for piece, logprob in [
        *((c.piece, c.logprob) for c in score.top),
        (score.piece, score.logprob),
    ]:
        alternatives.setdefault(token_text(piece), logprob)
    return alternatives


class _CompletionDialect:
    id_prefix = "cmpl"
    reasoning_tokens = 0

    def __init__(self, writers: list[_ChoiceWriter]) -> None:
        self._writers = writers

    def opening(self, index: int) -> CompletionChoice | None:
        """Choices may start in any order, and clients expect to meet them by index."""
        return self._writers[index].write(Delta(index)) if len(self._writers) > 1 else None

    def pieces(self, delta: Delta) -> list[CompletionChoice]:
        return [self._writers[delta.index].write(delta)]

    def chunk(self, choices: list[CompletionChoice], **fields: Any) -> Completion:
        return Completion(choices=choices, **fields)

    def whole(self, choices: list[list[CompletionChoice]], **fields: Any) -> Completion:
        return self.chunk(list(map(_fold, choices)), **fields)


def _fold(pieces: list[CompletionChoice]) -> CompletionChoice:
    logprobs = None
    if parts := [piece.logprobs for piece in pieces if piece.logprobs]:
        names = CompletionLogprobs.model_fields
        lists = {name: [item for part in parts for item in getattr(part, name)] for name in names}
        logprobs = CompletionLogprobs(**lists)
    text = "".join(piece.text for piece in pieces)
    return pieces[-1].model_copy(update={"text": text, "logprobs": logprobs})
