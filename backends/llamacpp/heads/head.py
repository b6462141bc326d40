"""A draft head that follows its model's slots.

The head attends to a cache of its own, which is forked and cut as the model's is. It reads the
model's tokens late, just before its next draft or in a batch, and so costs little while unused.
Gemma 4's head reads the model's own cache instead, and needs only the last state.
"""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from backends.engine.drafts.acceptance import DOUBTFUL
from backends.engine.drafts.head import Wanted
from backends.engine.runtime import Chunk
from backends.errors import BackendError
from backends.llamacpp.context import Context
from backends.llamacpp.heads.backlog import Backlog
from backends.llamacpp.heads.context import HeadContext, Row
from backends.llamacpp.library import lib
from backends.llamacpp.model import GGUFModel
from backends.spec import ModelSpec

log = logging.getLogger(__name__)

_LONGEST_BACKLOG = 32
_BATCH_TOKENS = 128


class LlamaHead:
    def __init__(
        self, weights: GGUFModel, spec: ModelSpec, main: Context, settings: dict[str, Any]
    ) -> None:
        """`settings` are those of `main`."""
        self._main, self._vocabulary = main, weights.vocab_size
        self._width: int = lib.llama_model_n_embd_out(weights.handle)
        self._context = HeadContext(weights, spec, **_head_settings(settings, main))
        self._shares_cache = bool(lib.llama_get_ctx_other(self._context.handle))
        self.use_threads = self._context.use_threads
        lib.llama_set_embeddings_nextn(main.handle, True, False)
        lib.llama_set_embeddings_nextn(self._context.handle, True, True)
        self._backlogs: dict[int, Backlog] = {}
        # As they were after the last pass. A recurrent model that drafted wrongly goes back to
        # before it, and then only these have the states of the tokens that were right.
        self._latest: dict[int, Backlog] = {}

    def follow(self, chunks: Sequence[Chunk]) -> None:
        """After each pass of the model."""
        self._catch_up()
        count = sum(len(chunk.tokens) for chunk in chunks)
        pointer = lib.llama_get_embeddings_nextn(self._main.handle)
        states = np.ctypeslib.as_array(pointer, (count, self._width))
        self._latest = {}
        for chunk in chunks:
            own, states = np.split(states, [len(chunk.tokens)])
            backlog = self._backlogs.get(chunk.slot)
            # As when its tokens were restored from a tier. The head then knows only what follows.
            if backlog is None or backlog.end != chunk.start:
                self.truncate(chunk.slot, 0)
                backlog = Backlog.blank(chunk.start, self._width)
            # An image's tokens are negative. Their states still tell the head of it.
            tokens = [max(token, 0) for token in chunk.tokens]
            self._backlogs[chunk.slot] = self._latest[chunk.slot] = backlog.followed_by(tokens, own)

    def fork(self, source: int, target: int, length: int) -> None:
        if backlog := self._backlogs.get(source):
            self._backlogs[target] = backlog = backlog.up_to(length)
            if not self._shares_cache:
                lib.llama_memory_seq_cp(self._context.memory, source, target, 0, backlog.start)

    def truncate(self, slot: int, length: int) -> None:
        backlog = self._backlogs.pop(slot, None)
        if backlog and length:
            self._backlogs[slot] = backlog.up_to(length)
        self._cut(slot, length)

    def can_draft(self, wanted: Wanted) -> bool:
        return self._known(wanted) is not None

    def draft(self, wanted: list[Wanted]) -> list[list[int]]:
        drafts: dict[int, list[int]] = {each.slot: [] for each in wanted}
        counts = {each.slot: each.most for each in wanted}
        known = [(each, backlog) for each in wanted if (backlog := self._known(each))]
        rows = [Row(w.slot, backlog.end, w.pending[-1], backlog.states[-1]) for w, backlog in known]
        try:
            self._context.read([row for w, backlog in known for row in self._rows(w.slot, backlog)])
            while rows:
                guesses = zip(rows, self._context.guess(rows, self._vocabulary), strict=True)
                rows = []
                for row, (token, logprob, state) in guesses:
                    drafts[row.slot].append(token)
                    if logprob > DOUBTFUL and len(drafts[row.slot]) < counts[row.slot]:
                        position = row.position + (not self._shares_cache)
                        rows.append(Row(row.slot, position, token, state))
        except BackendError as error:
            self._start_over(error)
        else:
            for each in wanted:
                self._backlogs[each.slot] = self._backlogs[each.slot].emptied()
                self._cut(each.slot, each.start)
        return list(drafts.values())

    def _known(self, wanted: Wanted) -> Backlog | None:
        """The slot's backlog, with all its pending tokens but the last."""
        backlog, earlier = self._backlogs.get(wanted.slot), wanted.pending[:-1]
        if backlog is None or backlog.end != wanted.start or wanted.pending[-1] < 0:
            return None
        if not earlier:
            return backlog
        latest = self._latest.get(wanted.slot)
        if self._shares_cache or latest is None or latest.start != backlog.start:
            return None
        latest = latest.up_to(backlog.end + len(earlier))
        return latest if latest.tokens == backlog.tokens + earlier else None

    def _rows(self, slot: int, backlog: Backlog) -> list[Row]:
        pairs = () if self._shares_cache else zip(backlog.tokens, backlog.states, strict=False)
        # Heads are trained without the first token, which has no state before it.
        return [Row(slot, at, *pair) for at, pair in enumerate(pairs, backlog.start) if at]

    def _catch_up(self) -> None:
        long = {
            s: each for s, each in self._backlogs.items() if len(each.tokens) > _LONGEST_BACKLOG
        }
        rows = [row for slot, each in long.items() for row in self._rows(slot, each)]
        self._backlogs |= {slot: each.emptied() for slot, each in long.items()}
        try:
            self._context.read(rows)
        except BackendError as error:
            self._start_over(error)

    def _cut(self, slot: int, length: int) -> None:
        if not self._shares_cache:
            lib.llama_memory_seq_rm(self._context.memory, slot, length, -1)

    def _start_over(self, error: BackendError) -> None:
        """Replies do not depend on the head, which only guesses worse for what it forgets."""
        log.debug("the draft head forgets what it has read: %s", error)
        for slot in list(self._backlogs):
            self.truncate(slot, 0)


def _head_settings(settings: dict[str, Any], main: Context) -> dict[str, Any]:
    ids = settings["n_seq_max"]
    return settings | {
        "ctx_type": lib.LLAMA_CONTEXT_TYPE_MTP,
        "ctx_other": main.handle,
        # Forks share what the head has read, but each reads its backlog for itself.
        "n_ctx": settings["n_ctx"] + ids * _LONGEST_BACKLOG,
        "n_batch": max(_BATCH_TOKENS, ids),
        "n_ubatch": max(_BATCH_TOKENS, ids),
        "n_outputs_max": ids,
    }
