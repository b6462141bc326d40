"""Bounds the Python work that is done for a request before it is billed.

A thread cannot be stopped from outside, so every loop whose length a request decides calls `check`.
"""

import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from gateway.errors import GatewayError

T = TypeVar("T")
# Of processor time, for all of one request's reading, schemas and templating.
MOST_SECONDS = 10
# Reading a thread's clock is a system call.
_CHECKS_PER_READING = 64


class Budget:
    def __init__(self) -> None:
        # Set from the event loop once nobody waits for the result.
        self.is_abandoned = False
        self._left, self._deadline, self._checks = float(MOST_SECONDS), 0.0, 0

    def spend_on(self, work: Callable[[], T]) -> T:
        token, self._deadline = _current.set(self), time.thread_time() + self._left
        try:
            return work()
        finally:
            self._left = self._deadline - time.thread_time()
            _current.reset(token)

    def check(self) -> None:
        self._checks += 1
        is_due = self._checks % _CHECKS_PER_READING == 0
        if self.is_abandoned or (is_due and time.thread_time() > self._deadline):
            raise OverBudgetError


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
