"""In a worker: tokenises, decodes images and compiles grammars beside the step loop, fairly."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Literal, TypeVar

from backends.base import Detokenize, Event, Generate, Grammar, Score, Tokenize, TokenizeImage
from backends.engine.grammar import Compiler
from backends.engine.runtime import Tokenizer
from backends.engine.spans import without_images
from backends.errors import BackendError, RequestError
from backends.process import wire
from backends.system.lanes import Lanes, give_way_if_busy
from backends.system.logs import explain

if TYPE_CHECKING:
    from backends.engine.sight import Sight

T = TypeVar("T")
Outcome = Event | wire.Submit


class Preparer:
    def __init__(
        self, tokenizer: Tokenizer, deliver: Callable[[Outcome], None], sight: "Sight | None" = None
    ) -> None:
        """`deliver` gets a job's last event, or the job once it is ready for the engine."""
        self._tokenizer, self._compiler, self._deliver = tokenizer, Compiler(tokenizer), deliver
        self._sight = sight
        # Apart, so that a slow grammar or a large image holds up no prompt.
        self._tokenizing, self._compiling, self._decoding = Lanes(), Lanes(), Lanes()
        self._jobs: dict[int, Literal["waiting", "running", "cancelled"]] = {}
        # Also held to deliver, so that a cancel cannot pass its job on the way to the engine.
        self._lock = threading.Lock()

    def take(self, command: wire.Command) -> bool:
        """False if the command is the engine's."""
        if isinstance(command, wire.Cancel):
            return self._cancel(command.job)
        job, request = command.job, command.request
        if isinstance(request, Tokenize | Detokenize):
            lanes = None if _is_short(request) else self._tokenizing
            self._start(job, partial(self._convert, job, request), lanes, request.owner)
        elif isinstance(request, TokenizeImage):
            is_known = self._sight and self._sight.knows(request.scope, [request.image])
            lanes = None if is_known else self._decoding
            self._start(job, partial(self._look, job, request), lanes, request.owner)
        elif isinstance(request, Generate | Score) and self._has_new_images(request):
            self._start(job, partial(self._look, job, request), self._decoding, request.owner)
        elif grammar := _grammar_of(request):
            lanes = None if self._compiler.cached(grammar) else self._compiling
            self._start(job, partial(self._compile, job, grammar, request), lanes, request.owner)
        else:
            return False
        return True

    def _start(
        self, job: int, work: Callable[[], Outcome], lanes: Lanes | None, owner: str
    ) -> None:
        self._jobs[job] = "waiting"
        if lanes:
            lanes.submit(owner, partial(self._run, job, work))
        else:
            self._run(job, work)

    def _run(self, job: int, work: Callable[[], Outcome]) -> None:
        with self._lock:
            if job not in self._jobs:
                return
            self._jobs[job] = "running"
        outcome = work()
        with self._lock:
            is_cancelled = self._jobs.pop(job) == "cancelled"
            self._deliver(Event(job, done=True) if is_cancelled else outcome)

    def _cancel(self, job: int) -> bool:
        """A running job ends when its thread is free, so that its key still answers for it."""
        with self._lock:
            if (state := self._jobs.get(job)) == "waiting":
                del self._jobs[job]
                self._deliver(Event(job, done=True))
            elif state:
                self._jobs[job] = "cancelled"
        return state is not None

    def _convert(self, job: int, request: Tokenize | Detokenize) -> Event:
        tokenizer, event = self._tokenizer, Event(job, done=True)
        try:
            if isinstance(request, Detokenize):
                inputs = self._while_wanted(job, request.inputs)
                event.texts = [tokenizer.decode(without_images(each)) for each in inputs]
            else:
                texts = self._while_wanted(job, request.texts)
                event.tokens = [_encode(tokenizer, text, request) for text in texts]
        except BaseException as error:  # A panic in Rust is not an Exception.
            event.error = f"the tokenizer failed: {explain(error)}"
        return event

    def _has_new_images(self, request: Generate | Score) -> bool:
        """As when another replica tokenised them."""
        return self._sight is not None and not self._sight.knows(request.scope, request.images)

    def _look(self, job: int, request: TokenizeImage | Generate | Score) -> Outcome:
        images = [request.image] if isinstance(request, TokenizeImage) else request.images
        try:
            if not (sight := self._sight):
                raise RequestError("this model takes no images")
            tokens = [sight.tokenize(request.scope, i) for i in self._while_wanted(job, images)]
        except Exception as error:  # Such as a lack of memory.
            fault = error.fault if isinstance(error, BackendError) else "backend"
            return Event(job, done=True, error=explain(error), fault=fault)
        if isinstance(request, TokenizeImage):
            return Event(job, done=True, tokens=tokens)
        if isinstance(request, Generate) and (grammar := _grammar_of(request)):
            return self._compile(job, grammar, request)
        return wire.Submit(job, request)

    def _compile(self, job: int, grammar: Grammar, request: Grammar | Generate) -> Outcome:
        try:
            give_way_if_busy()
            compiled = self._compiler.compile(grammar)
        except BaseException as error:  # A panic in Rust is not an Exception.
            return Event(job, done=True, error=explain(error), fault="request")
        if isinstance(request, Grammar):
            return Event(job, done=True)
        return wire.Submit(job, replace(request, compiled=compiled))

    def _while_wanted(self, job: int, items: list[T]) -> Iterator[T]:
        for item in items:
            if self._jobs[job] == "cancelled":
                return
            give_way_if_busy()
            yield item


def _grammar_of(request: object) -> Grammar | None:
    if isinstance(request, Generate) and request.grammar is not None:
        return Grammar(request.grammar, request.markers, request.scope)
    return request if isinstance(request, Grammar) else None


def _is_short(request: Tokenize | Detokenize) -> bool:
    """Such a text takes less time to tokenise than to hand to another thread."""
    return (
        isinstance(request, Tokenize) and len(request.texts) == 1 and len(request.texts[0]) <= 1000
    )


def _encode(tokenizer: Tokenizer, text: str, request: Tokenize) -> list[int]:
    tokens = tokenizer.encode(text, request.add_special)
    if request.truncate is None or len(tokens) <= request.truncate:
        return tokens
    closing = tokenizer.encode("", request.add_special)
    while closing and tokens[-len(closing) :] != closing:
        del closing[0]
    return tokens[: request.truncate - len(closing)] + closing
