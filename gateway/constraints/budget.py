"""Bounds and paces the Python work that is done for a request off the event loop.

A thread cannot be stopped from outside, so every loop whose length a request decides calls `check`.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from gateway.errors import GatewayError

T = TypeVar("T")
# Of processor time, for all of one request's reading, schemas and templating. Gemma 4's template
# takes seconds for a few hundred calls, and others are protected by the rests, so this is high.
MOST_SECONDS = 60
# Past this much work, it rests this many times as long as it works, while other keys are served.
_PROMPT_SECONDS, _REST = 0.02, 3
# Reading a thread's clock is a system call, so it is done only this often.
_SLICE_SECONDS = 0.002


class Budget:
    def __init__(self, has_company: Callable[[], bool], most: float = MOST_SECONDS) -> None:
        # Set from the event loop once nobody waits for the result.
        self.is_abandoned = False
        self._has_company, self._most = has_company, most
        self._spent = self._clock = self._due = 0.0

    def spend_on(self, work: Callable[[], T]) -> T:
        token, self._clock = _current.set(self), time.thread_time()
        try:
            self.check()
            return work()
        finally:
            self._reckon()
            _current.reset(token)

    def check(self) -> None:
        if time.monotonic() >= self._due:
            self._reckon()
        if self.is_abandoned or self._spent > self._most:
            raise OverBudgetError

    def _reckon(self) -> None:
        worked, self._clock = (now := time.thread_time()) - self._clock, now
        self._spent += worked
        if self._spent > _PROMPT_SECONDS and self._has_company():
            time.sleep(_REST * worked)
        self._due = time.monotonic() + _SLICE_SECONDS


class OverBudgetError(GatewayError):
    """Code that catches other failures must let this one through."""

    def __init__(self) -> None:
        message = f"The request takes over {MOST_SECONDS} s to prepare."
        advice = "Send simpler schemas, or fewer tools or messages."
        super().__init__(f"{message} {advice}", code="request_too_complex")


_current: ContextVar[Budget | None] = ContextVar("budget", default=None)


def check() -> None:
    if budget := _current.get():
        budget.check()


def each(items: Iterable[T]) -> Iterator[T]:
    for item in items:
        check()
        yield item
