"""Reads a tree of tokens, each shared stretch once.

A stretch is an ordinary sequence. When it is read it stays in the prefix cache, where the
stretches that follow it find it and fork. If it is evicted first, they only compute more.
"""

import math
from array import array
from bisect import bisect_left
from collections import defaultdict
from functools import cached_property
from itertools import accumulate, islice, takewhile

import numpy as np

from backends.base import Ask, Score
from backends.engine.draws import Draw, Drawn
from backends.engine.prefix_cache import Parked
from backends.engine.progress import Progress
from backends.engine.rivals import Rivals
from backends.engine.runtime import Tokenizer
from backends.engine.scheduler import Scheduler
from backends.engine.sequence import Sequence, scope_of


class Spellings:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._longer: dict[int, list[int]] = {}

    def tokens_for(self, ask: Ask) -> list[int]:
        if not ask.or_longer:
            return [ask.token]
        if ask.token not in self._longer:
            piece = self._tokenizer.piece
            start = piece(ask.token)
            later = islice(self._ordered, bisect_left(self._ordered, start, key=piece), None)
            found = takewhile(lambda token: piece(token).startswith(start), later)
            self._longer[ask.token] = list({ask.token, *found})
        return self._longer[ask.token]

    @cached_property
    def _ordered(self) -> list[int]:
        tokens = set(range(self._tokenizer.vocabulary.size)) - self._tokenizer.hidden_tokens
        return sorted(tokens, key=self._tokenizer.piece)


class Branch:
    """One stretch while it is being read. To the loop it looks like a Choice."""

    def __init__(self, tree: "Tree", number: int, parent: "Branch | None") -> None:
        request = tree.request
        stretch = request.stretches[number]
        self.number, self.parent, self.progress = number, parent, tree.progress
        self.finished = False
        self.unstarted_children = len(tree.children[number])
        self.tree = tree
        tokens = array("i", stretch.tokens)
        tokens = parent.sequence.tokens + tokens if parent else tokens
        self.root_length: int = parent.root_length if parent else len(tokens)
        self._unbilled = len(stretch.tokens)
        # For each position: its asks, and where their results go.
        self._asks: dict[int, list[tuple[Ask, int]]] = defaultdict(list)
        for place, ask in enumerate(stretch.asks, tree.first_results[number]):
            self._asks[len(tokens) - len(stretch.tokens) + ask.after].append((ask, place))
        adapter = request.adapter.key if request.adapter else ""
        first_row, scope = (
            min(self._asks, default=len(tokens) - 1),
            scope_of(request.scope, adapter),
        )
        self.sequence: Sequence = Sequence(tokens, tokens, first_row, request.owner, scope, adapter)
        self.sequence.reusable = self.root_length
        self._has_started = False

    def start(self) -> None:
        if not self._has_started:
            self._has_started = True
            self.progress.start()
            if self.parent:
                self.tree.note_fork(self.parent)
            else:
                self.progress.count_cached(self.sequence.reused, self.sequence.tier)
            self.count_computed(0)

    def count_computed(self, tokens: int) -> None:
        self.sequence.computed += tokens
        billed = max(0, self._unbilled - self.sequence.pending)
        self.progress.prompt_tokens += billed
        self._unbilled -= billed

    def draws(self, rows: int) -> list[Draw]:
        tokens_for, first = self.tree.spellings.tokens_for, self.sequence.next_row
        return [
            Draw(token=0, asked=[token for ask, _ in self._asks[at] for token in tokens_for(ask)])
            for at in range(first, first + rows)
        ]

    def advance(self, drawn: Drawn) -> None:
        logprobs = iter(drawn.asked)
        for ask, place in self._asks.pop(self.sequence.next_row):
            own = list(islice(logprobs, len(self.tree.spellings.tokens_for(ask))))
            self.tree.logprobs[place] = logprob = float(np.logaddexp.reduce(own))
            self.tree.rivals.learn(ask, logprob)
        self.sequence.next_row += 1
        self.finished = self.sequence.next_row == len(self.sequence.tokens)


class Tree:
    def __init__(
        self, request: Score, progress: Progress, scheduler: Scheduler, spellings: Spellings
    ) -> None:
        self.request = request
        self.progress = progress
        self.spellings = spellings
        self.first_results = [0, *accumulate(len(each.asks) for each in request.stretches)]
        self.logprobs = [math.nan] * self.first_results[-1]
        self.rivals = Rivals(request)
        self.children: dict[int, list[int]] = defaultdict(list)
        for number, stretch in enumerate(request.stretches):
            self.children[stretch.parent].append(number)
        self._scheduler = scheduler
        self._roots = self.children[-1][::-1]
        # A stack, so that one part of the tree is finished before the next takes slots.
        self._ready: list[tuple[int, Branch | None]] = []
        self._set_aside: list[tuple[int, Branch | None]] = []
        self._held: dict[Branch, Parked] = {}
        self._trunk: Parked | None = None
        self._reading = 0

    def next_wave(self, width: int) -> list[Branch]:
        """What was set aside gets another look when nothing else of its root is ready."""
        self.rivals.compare()
        wave = self._take_ready(width)
        if self._reading < width:
            self._ready, self._set_aside = self._set_aside, []
            wave += self._take_ready(width)
        # Each root is a whole prompt, and two at once could push each other out of the cache.
        if not self._reading and self._roots:
            self._ready, self._set_aside = [(self._roots.pop(), None)], []
            wave = self._take_ready(width)
        return wave

    def _take_ready(self, width: int) -> list[Branch]:
        wave: list[Branch] = []
        while self._ready and self._reading < width:
            number, parent = self._ready.pop()
            if self.rivals.matters(self.request.stretches[number]):
                wave.append(Branch(self, number, parent))
                self._reading += 1
            else:
                self._set_aside.append((number, parent))
        return wave

    def retire(self, branch: Branch, *, keep_cache: bool) -> None:
        self._reading -= 1
        sequence, cache = branch.sequence, self._scheduler.cache
        if branch.finished:
            self._ready += [(child, branch) for child in self.children[branch.number][::-1]]
        if not keep_cache or sequence.slot < 0:
            self._scheduler.remove(sequence, keep_cache=False)
            return
        if branch.parent and branch.finished and branch.unstarted_children:
            self._held[branch] = cache.hold(sequence)
            cache.pin(self._trunk)
        elif branch.parent and cache.pin(self._trunk):
            cache.release(sequence.slot)
        else:
            # Only a root is of use later. If it was evicted, each wave would read it again.
            cache.unpin(self._trunk)
            self._trunk = cache.park_start(sequence, min(branch.root_length, sequence.computed))
            cache.pin(self._trunk)
        self._scheduler.leave(sequence)

    def note_fork(self, parent: Branch) -> None:
        parent.unstarted_children -= 1
        if not parent.unstarted_children and parent in self._held:
            self._scheduler.cache.discard(self._held.pop(parent))

    def close(self) -> None:
        self._scheduler.cache.unpin(self._trunk)
        while self._held:
            self._scheduler.cache.discard(self._held.popitem()[1])
