"""Starts the next decode step before the engine has heard of this one's tokens.

The tokens go from the sampler to the next step without leaving the device. While that step runs,
the engine turns them into text, reports, and schedules. It nearly always asks for the step that
is running. Rows that it does not ask for are taken back, and what it adds gets a pass of its own.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backends.base import Sampling
from backends.engine.draws import Draw, Drawn
from backends.engine.runtime import CacheFullError, Chunk, OutOfMemoryError, Saved
from backends.engine.sampler import Sampler
from backends.pytorch import packing
from backends.pytorch.attention import Layer
from backends.pytorch.device_sampler import Search, checked_search, draw_on_device, within_top_p
from backends.pytorch.devices import upload
from backends.pytorch.limits import Limits
from backends.pytorch.runtime import TorchRuntime
from backends.system.logs import one_line

log = logging.getLogger(__name__)

_CHECKED_STEPS = 4


class OverlappingRuntime(TorchRuntime):
    """The same as its base, until `speed_up` is called."""

    def __init__(self, model: Any, layers: Sequence[Layer], limits: Limits) -> None:
        super().__init__(model, layers, limits)
        self.overlaps = False
        self.truncate = self._truncate
        self._search: Search = within_top_p
        # The last pass, and the logits that it returned.
        self._last: tuple[Sequence[Chunk], Tensor | None] = (), None
        # For each slot that is a token ahead of the engine: its chunk, and its row of `_early`.
        self._ahead: dict[int, tuple[Chunk, int]] = {}
        self._early = torch.empty(0)

    @torch.inference_mode()
    def speed_up(self) -> None:
        """Turns on what gives the same results here. Every slot must be empty."""
        if self.path != "sdpa":
            self._search = _if_it_works(
                "the kernel for top_p", lambda: checked_search(self._device), within_top_p
            )
        # A recurrent state could not be taken back.
        if self._graphs and self.rewinds:
            self.overlaps = _if_it_works("overlapped steps", self._check, False)

    @torch.inference_mode()
    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        ready = {chunk.slot: self._ahead.pop(chunk.slot)[1] for chunk in chunks if self._has(chunk)}
        self._take_back(*self._ahead)
        logits = self._complete(chunks, ready) if ready else super().forward(chunks)
        self._last = chunks, logits
        return logits

    def shift(self, slot: int, start: int, count: int) -> None:
        self._take_back(slot)
        super().shift(slot, start, count)

    def checkpoint(self, slot: int) -> Saved:
        self._take_back(slot)
        return super().checkpoint(slot)

    def restore_tokens(self, slot: int, start: int, end: int, saved: Saved) -> None:
        # They may need the cells.
        self._take_back(*self._ahead if end - start > self.cells.free else [slot])
        super().restore_tokens(slot, start, end, saved)

    def resume(self, source: int, target: int, length: int, checkpoint: Saved) -> None:
        self._take_back(*self._ahead)
        super().resume(source, target, length, checkpoint)

    def _truncate(self, slot: int, length: int) -> None:
        self._take_back(slot)
        self.cache.truncate(slot, length)

    def _take_back(self, *slots: int) -> None:
        self._last = (), None
        for slot in self._ahead.keys() & set(slots):
            self.cache.truncate(slot, self._ahead.pop(slot)[0].start)

    def _has(self, chunk: Chunk) -> bool:
        early = self._ahead.get(chunk.slot)
        return early is not None and early[0] == replace(chunk, tokens=list(chunk.tokens))

    def _complete(self, chunks: Sequence[Chunk], ready: dict[int, int]) -> Tensor:
        """`ready` has the row of each slot whose chunk has been run."""
        rest, rows = [chunk for chunk in chunks if chunk.slot not in ready], list(ready.values())
        if not rest and rows == list(range(len(self._early))):
            return self._early
        try:
            with self._undone_if_memory_runs_out([]):
                # A copy, since the next pass may write where they are.
                logits = self._early[upload(rows, np.int64, self._device)]
                if not rest:
                    return logits
                logits = torch.cat([logits, super().forward(rest)])
                return logits[upload(_in_order(chunks, ready), np.int64, self._device)]
        except (CacheFullError, OutOfMemoryError):
            for chunk in chunks:
                self.cache.truncate(chunk.slot, chunk.start)
            raise

    def _draw_on_device(self, logits: Tensor, draws: Sequence[Draw]) -> list[Drawn | None]:
        (chunks, last), self._last = self._last, ((), None)
        if not (self.overlaps and logits is last and self._is_decoding(chunks, draws)):
            return draw_on_device(logits, draws, self._search)
        following = [replace(chunk, start=chunk.start + 1) for chunk in chunks]

        def run_ahead(tokens: Tensor) -> None:
            assert self._graphs
            self.cache.make_room(following)
            self._ahead = {chunk.slot: (chunk, row) for row, chunk in enumerate(following)}
            self._early = self._graphs(packing.pack(following, self.cache), tokens)

        drawn = draw_on_device(logits, draws, self._search, run_ahead)
        for row, (chunk, each) in enumerate(zip(following, drawn, strict=True)):
            self._ahead[chunk.slot] = replace(chunk, tokens=[each.token] if each else []), row
        return drawn

    def _is_decoding(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> bool:
        """Whether all that the pass did was to add one token to each reply, and can again."""
        assert self._graphs
        room = min(self._graphs.largest, *(group.cells.free for group in self.cache.groups))
        return (
            len(chunks) <= room
            and all(draw.sampler and not draw.asked for draw in draws)
            and all(len(c.tokens) == c.rows == 1 and c.start + 1 < self._context for c in chunks)
            and not any(chunk.adapter or chunk.tiles for chunk in chunks)
        )

    def _check(self) -> bool:
        """The same graph on the same tokens must give the same logits either way."""
        results, draw = [], Draw(Sampler(Sampling(temperature=0), []))
        try:
            for overlaps in (False, True):
                self.overlaps, token, rows = overlaps, 1, []
                for at in range(_CHECKED_STEPS):
                    logits = self.forward([Chunk(0, at, [token], 1)])
                    rows.append(logits.clone())
                    [drawn] = self.draw(logits, [draw])
                    token = drawn.token if drawn else 0
                results.append(torch.cat(rows))
                self.truncate(0, 0)
        finally:
            self.truncate(0, 0)
        if not torch.allclose(results[0], results[1], rtol=0.01, atol=0.01):
            raise ArithmeticError("the logits differ")
        return True


def _in_order(chunks: Sequence[Chunk], ready: dict[int, int]) -> list[int]:
    """Where each of the chunks' rows is, if those of the ready slots come first."""
    arranged = sorted(chunks, key=lambda chunk: chunk.slot not in ready)
    starts = accumulate((chunk.rows for chunk in arranged), initial=0)
    firsts = {chunk.slot: at for chunk, at in zip(arranged, starts, strict=False)}
    return [firsts[chunk.slot] + row for chunk in chunks for row in range(chunk.rows)]


def _if_it_works(name: str, check: Callable[[], Any], otherwise: Any) -> Any:
    try:
        return check()
    except Exception as error:  # Triton and CUDA fail in many ways.
        log.warning("not using %s: %s", name, one_line(repr(error))[:300])
        return otherwise
