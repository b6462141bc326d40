"""Engines with tiers, driven in the test's own process."""

import time

import numpy as np

from backends.engine.tiers.attaching import attach
from backends.engine.tiers.limits import DiskLimits, TierLimits
from tests.support import scripted
from tests.support.driving import greedy, run

CONTEXT, CAPACITY = 1024, 2048


def text(seed, length=600):
    """Tokens that every tiny model has, and that are no control tokens."""
    return np.random.default_rng(seed).integers(20, 250, length).tolist()


class Tiered:
    def __init__(
        self, folder=None, runtime=None, memory=10**8, size=10**8, min_free=0, weights="these"
    ):
        """A new one on the same folder is a restart."""
        self.runtime = runtime or scripted.ScriptedRuntime(CAPACITY, batch_tokens=512)
        self.engine = scripted.engine(self.runtime, CONTEXT)
        # The tiny models have more tokens than the script.
        self.engine.tokenizer.piece = lambda token: b"%d " % token
        disk = folder and DiskLimits(str(folder), size, min_free)
        self.tiers = attach(self.engine, TierLimits(128, memory, disk), "tiny", weights)
        # Or what is restored would depend on the speed of the machine.
        pace = self.engine.scheduler.pace
        pace.learn, pace.last_step_seconds = lambda tokens, seconds: None, 1.0

    def ask(self, prompt, max_tokens=4, **options):
        [outcome] = run(self.engine, greedy(prompt, max_tokens, **options))
        assert outcome.error is None
        self.idle()
        return outcome

    def idle(self):
        while (seconds := self.tiers.while_idle()) is not None:
            time.sleep(seconds / 20)
        if disk := self.tiers.store.disk:
            disk._writer.submit(bool).result()

    def empty_live_cache(self):
        while self.engine.scheduler.cache.evict():
            pass

    def close(self):
        self.tiers.close()


def source(outcome):
    return outcome.usage.cache_tier, outcome.usage.cached_tokens


def saved_files(folder):
    return sorted(folder.glob("*/*/*.kv"))
