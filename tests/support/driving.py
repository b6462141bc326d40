"""Drives an engine in the test's own process."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from backends.base import Generate, Sampling, Usage
from backends.engine.drafts.pricing import Pricing
from backends.engine.runtime import Chunk

GREEDY = Sampling(temperature=0)


class Eager(Pricing):
    """Takes every draft, whatever the clock says."""

    def choose(self, load, chances, *, uses_model):
        return 0.01


class Steady(Pricing):
    """Learns its prices from a machine whose steps take the same time in every run."""

    def learn(self, load, drafts, seconds, *, uses_model):
        super().learn(load, drafts, 7 + load + drafts, uses_model=uses_model)


@dataclass
class Outcome:
    texts: dict = field(default_factory=lambda: defaultdict(str))
    scores: dict = field(default_factory=lambda: defaultdict(list))
    usage: Usage | None = None
    error: str | None = None
    vectors: list | None = None
    logprobs: list | None = None


def greedy(prompt, max_tokens=8, **options):
    options = {"sampling": GREEDY, "ignore_eos": True, "logprobs": 0} | options
    # A remembered reply would equal the first one whatever the runtime did.
    options.setdefault("remember_draws", False)
    return Generate([list(prompt)], max_tokens=max_tokens, **options)


def finish(engine, events=()):
    """Steps until idle. The outcomes are keyed by job, in the order that they ended."""
    events, outcomes, ended = list(events), defaultdict(Outcome), {}
    while engine.busy:
        events += engine.step()
    for event in events:
        assert event.job not in ended
        outcome = outcomes[event.job]
        for delta in event.deltas:
            outcome.texts[delta.index] += delta.text
            outcome.scores[delta.index] += delta.prompt_scores + delta.scores
        if event.done:
            outcome.usage, outcome.error, outcome.vectors = event.usage, event.error, event.vectors
            outcome.logprobs, ended[event.job] = event.logprobs, outcome
    return ended


def run(engine, *requests):
    for job, request in enumerate(requests):
        engine.add(job, request, 0.0)
    outcomes = finish(engine)
    return [outcomes[job] for job in range(len(requests))]


def computed(runtime):
    return sum(len(chunk.tokens) for chunks in runtime.passes for chunk in chunks)


def recompute(runtime, prompt, reply):
    """The logprob of each token of the reply, with nothing cached."""
    runtime.truncate(0, 0)
    tokens, logprobs = prompt + reply, []
    for at in range(0, len(tokens) - 1, 32):
        given = tokens[:-1][at : at + 32]
        rows = np.asarray(runtime.forward([Chunk(0, at, given, len(given))]))
        logprobs += list(
            rows[range(len(given)), tokens[at + 1 : at + 33]] - np.logaddexp.reduce(rows, axis=1)
        )
    return logprobs[len(prompt) - 1 :]


def assert_idle(engine, runtime):
    scheduler = engine.scheduler
    assert not scheduler.running
    assert not scheduler.waiting
    assert not scheduler.background
    assert sorted([*scheduler.cache.free, *scheduler.cache.parked]) == list(range(runtime.slots))
    while scheduler.cache.evict():
        pass
    assert runtime.used == scheduler.cache.checkpoints.size_bytes == 0
