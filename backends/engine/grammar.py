"""Compiles grammars with llguidance, away from the step loop, and follows them through a reply."""

import logging
import threading
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from backends.base import Grammar
from backends.engine.runtime import Tokenizer
from backends.errors import RequestError
from backends.escaping import Escaper

log = logging.getLogger(__name__)

CACHED_GRAMMARS = 64
# An ambiguous grammar costs more with each token, within llguidance's own limits. So a reply has an
# allowance of processor time, which each token tops up. Ordinary grammars use under a millisecond.
MOST_SECONDS, SECONDS_PER_TOKEN = 1.0, 0.025
_LIMITS = LLParserLimits(verbose_errors=False)
_PLAIN_WORDS = {
    "NoExtension": "it leads to a point that no text can follow",
    "too many expressions": "it is too complex to follow. Make its repetitions shorter",
    "Current row has": "it allows too many things at one point, such as over 1,000 optional keys",
    "Too many items": "it is too ambiguous to follow, or never ends",
}


class Compiled:
    """A grammar, advanced past the tokens that every reply must open with."""

    def __init__(self, matcher: LLMatcher) -> None:
        # A mask works forced text out too, and unlike `_force` lets other threads run meanwhile.
        if not matcher.is_error():
            matcher.compute_bitmask()
        self.opening = _force(matcher)
        self.is_finished = matcher.is_stopped()
        # The first mask is the costliest, and the copies inherit what it builds.
        if not self.is_finished:
            matcher.compute_bitmask()
        _check(matcher)
        self.matcher = matcher

    def guide(self) -> "Guide":
        return Guide(self)


class Guide:
    """One choice's place in a grammar. Its methods may raise RequestError."""

    def __init__(self, compiled: Compiled) -> None:
        self.is_finished = compiled.is_finished
        self._compiled = compiled
        # The processor time of its last token, and of all of them.
        self.last_seconds = self.seconds = 0.0
        self._allowance = MOST_SECONDS

    def mask(self) -> bytes:
        """One bit per token, lowest first."""
        began, self.last_seconds = time.thread_time(), 0.0
        mask = self._matcher.compute_bitmask()
        _check(self._matcher)
        self._charge(began)
        return mask

    def advance(self, *tokens: int) -> list[int]:
        """Take tokens that it allows, and return those that must follow them."""
        began, self._allowance = (
            time.thread_time(),
            min(MOST_SECONDS, self._allowance + SECONDS_PER_TOKEN),
        )
        self._matcher.consume_tokens(list(tokens))
        forced = _force(self._matcher)
        self.is_finished = self._matcher.is_stopped()
        self._charge(began)
        return forced

    def allowed_start(self, tokens: list[int]) -> list[int]:
        """As many of `tokens` as could come next."""
        began = time.thread_time()
        count = self._matcher.validate_tokens(tokens)
        self._charge(began)
        return tokens[:count]

    def _charge(self, began: float) -> None:
        seconds = time.thread_time() - began
        self.last_seconds += seconds
        self.seconds += seconds
        self._allowance -= seconds
        if self._allowance < 0:
            limit = f"{SECONDS_PER_TOKEN * 1000:g} ms"
            raise RequestError(f"following it takes over {limit} a token. Make it less ambiguous.")

    @cached_property
    def _matcher(self) -> LLMatcher:
        return self._compiled.matcher.deep_copy()


def _force(matcher: LLMatcher) -> list[int]:
    forced = [] if matcher.is_stopped() else matcher.compute_ff_tokens()
    if forced:
        matcher.consume_tokens(forced)
    _check(matcher)
    return forced


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        error = " ".join(matcher.get_error().replace("<non-verbose/>", "").split())[:400]
        plain = next((words for key, words in _PLAIN_WORDS.items() if key in error), None)
        raise RequestError(f"{plain} ({error})." if plain else error)


class Compiler:
    """Safe to call from several threads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._vocabularies: dict[tuple[str, ...], _Vocabulary] = {}
        self._vocabulary_lock = threading.Lock()
        self._cache: LRUCache[Grammar, Compiled] = LRUCache(CACHED_GRAMMARS)
        self._cache_lock = threading.Lock()

    def cached(self, grammar: Grammar) -> Compiled | None:
        with self._cache_lock:
            return self._cache.get(grammar)

    def compile(self, grammar: Grammar) -> Compiled:
        if compiled := self.cached(grammar):
            return compiled
        with self._vocabulary_lock:
            if grammar.markers not in self._vocabularies:
                self._vocabularies[grammar.markers] = _Vocabulary(self._tokenizer, grammar.markers)
                log.debug("indexed the vocabulary for grammars")
        vocabulary = self._vocabularies[grammar.markers]
        matcher = LLMatcher(vocabulary.guidance, grammar.source, log_level=0, limits=_LIMITS)
        compiled = Compiled(matcher)
        with self._cache_lock:
            self._cache[grammar] = compiled
        return compiled


class _Vocabulary:
    """Any Tokenizer, in the shape that llguidance's TokenizerWrapper reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, markers: Sequence[str]) -> None:
        if not tokenizer.end_tokens:
            raise RequestError("this model has no end token, which a grammar needs")
        self._tokenizer = tokenizer
        self._escape = Escaper(set(tokenizer.vocabulary.control_tokens) - set(markers)).escape
        hidden = {t for t in tokenizer.hidden_tokens if tokenizer.piece(t).decode() not in markers}
        self.eos_token_id = min(tokenizer.end_tokens)
        self.tokens = [tokenizer.piece(token) for token in range(tokenizer.vocabulary.size)]
        self.special_token_ids = list(hidden | tokenizer.end_tokens)
        # A tokenizer may put a space before a text, which must not happen in mid-reply.
        self._lead = "\x02" if tokenizer.adds_space else ""
        self._lead_tokens = len(tokenizer.encode(self._lead, False))
        ends = sorted(tokenizer.end_tokens)
        self.guidance = LLTokenizer(TokenizerWrapper(self), eos_token=ends)

    def __call__(self, text: Any) -> list[int]:
        """The tokens of forced text."""
        data: bytes = text if isinstance(text, bytes) else text.encode()
        escaped = self._lead + self._escape(data.decode())
        tokens = self._tokenizer.encode(escaped, False)[self._lead_tokens :]
        if b"".join(self.tokens[token] for token in tokens) == data:
            return tokens
        # The tokenizer normalised the text, and forced text has to be exact.
        return self.guidance.greedy_tokenize(data.decode()) if hasattr(self, "guidance") else []
