"""One key's limits, and what its running requests hold of them."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Literal

from gateway.accounts.ledger import periods
from gateway.accounts.rates import Window
from gateway.errors import GatewayError, LimitError
from schemas.keys import Key

RATE_HEADERS = [
    f"x-ratelimit-{figure}-{unit}"
    for unit in ("requests", "tokens")
    for figure in ("limit", "remaining", "reset")
]
# A key's uploads may take this much of the temporary folder together, unless one alone is larger.
UPLOADS_MB = 4000


class Account:
    def __init__(self, key: Key, spent_in: Callable[[str, str], int]) -> None:
        """`spent_in` gives the tokens that the ledger has for a period and a key id."""
        self.key = key
        self.running = 0
        self.requests = Window()
        self.tokens = Window()
        self._spent_in = spent_in
        self.reserved = 0
        self._upload_bytes = 0
        # One line for live requests, and one for those of batches.
        self.turns = asyncio.Lock(), asyncio.Lock()
        self._changed = asyncio.Event()

    def update(self, key: Key) -> None:
        self.key = key
        self._changed.set()

    def check_active(self) -> None:
        if (status := self.key.status(time.time())) != "active":
            raise unauthorized(f"The API key is {status}. Ask the server's admin for another.")

    def check_funds(self) -> None:
        self.check_active()
        self._check_budget(1)

    def check_entry(self) -> None:
        key = self.key
        self.check_funds()
        if key.concurrency and self.running >= key.concurrency:
            message = f"This key may run {key.concurrency} requests at once, and already does."
            raise _rate_limited(message, "requests", 1)
        if key.rpm and (wait := self.requests.seconds_until(key.rpm - 1)):
            raise _rate_limited(f"This key may send {key.rpm} requests a minute.", "requests", wait)
        self._check_token_rate(1)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """A request that takes work before it is admitted counts as running meanwhile."""
        self.check_entry()
        self.running += 1
        try:
            yield
        finally:
            self.running -= 1

    @contextmanager
    def uploading(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that hears the upload's size as it grows, and may refuse it."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            others = self._upload_bytes - held
            if size > held and others and others + size > UPLOADS_MB * 2**20:
                message = f"This key may have {UPLOADS_MB} MB of uploads in progress at once."
                raise _rate_limited(message, "requests", 5)
            self._upload_bytes, held = others + size, size

        try:
            yield hold
        finally:
            self._upload_bytes -= held

    def enter(self) -> None:
        self.running += 1
        self.requests.add(1)

    async def reserve(self, prompt: int | None, least: int, most: int) -> int:
        """Hold `most` tokens of the budget, or all that is left if that is at least `least`.

        What running requests hold mostly comes back, so a request that needs it waits for them.
        That way a budget is never overrun, and nothing is cut or refused before it is spent.
        `prompt` is None for a batch's line, which has no part in the rates.
        """
        async with self.turns[prompt is None]:
            while (granted := self.try_to_reserve(prompt, least, most)) is None:
                self._changed.clear()
                await self._changed.wait()
        return granted

    def try_to_reserve(self, prompt: int | None, least: int, most: int) -> int | None:
        self.check_active()
        self._check_budget(least)
        if prompt is not None:
            self._check_token_rate(prompt)
        left = self.budget_left
        if left is not None and self.reserved:
            share = self._share_of_batches(left) if prompt is None else left
            if most > share - self.reserved:
                return None
        granted = most if left is None else min(most, left)
        self.reserved += granted
        self.tokens.add(prompt or 0)
        return granted

    def _share_of_batches(self, left: int) -> int:
        """They hold only half of what is left, and nothing more while a live request waits."""
        return 0 if self.turns[False].locked() else left // 2

    def leave(self, reserved: int) -> None:
        self.running -= 1
        self.release(reserved)

    def release(self, reserved: int) -> None:
        self.reserved -= reserved
        self._changed.set()

    def spent(self, period: str) -> int:
        return self._spent_in(periods(time.time())[period], self.key.id)

    @property
    def budget_left(self) -> int | None:
        budget = self.key.budget
        return None if budget is None else max(0, budget - self.spent(self.key.budget_period))

    @property
    def budget_resets_at(self) -> datetime | None:
        today = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
        next_month = (today.replace(day=1) + timedelta(days=31)).replace(day=1)
        return {"day": today + timedelta(days=1), "month": next_month}.get(self.key.budget_period)

    def headers(self) -> list[tuple[bytes, bytes]]:
        rates = [("requests", self.key.rpm, self.requests), ("tokens", self.key.tpm, self.tokens)]
        return [
            (f"x-ratelimit-{figure}-{unit}".encode(), str(value).encode())
            for unit, limit, window in rates
            if limit
            for figure, value in (
                ("limit", limit),
                ("remaining", max(0, limit - window.used)),
                ("reset", f"{round(window.seconds_until(0), 3):g}s"),
            )
        ]

    def _check_token_rate(self, tokens: int) -> None:
        if not (tpm := self.key.tpm):
            return
        message = f"This key may use {tpm} tokens a minute"
        if tokens > tpm:
            raise LimitError(f"{message}, and the prompt has {tokens}. Shorten it.", "tokens", None)
        if wait := self.tokens.seconds_until(tpm - tokens):
            raise _rate_limited(f"{message}, and has used {self.tokens.used}.", "tokens", wait)

    def _check_budget(self, needed: int) -> None:
        if (left := self.budget_left) is None or left >= needed:
            return
        state = f"has {left} left, and this request needs {needed}" if left else "is spent"
        advice, seconds = "Ask the server's admin to raise it", None
        if resets_at := self.budget_resets_at:
            advice = f"It starts again on {resets_at:%Y-%m-%d} at 00:00 UTC"
            seconds = math.ceil(resets_at.timestamp() - time.time())
        message = f"This key's budget of {self.key.budget} tokens {state}. {advice}."
        raise LimitError(message, "budget", seconds)


def unauthorized(message: str) -> GatewayError:
    return GatewayError(message, kind="unauthenticated", code="invalid_api_key")


def _rate_limited(message: str, unit: Literal["requests", "tokens"], wait: float) -> LimitError:
    return LimitError(f"{message} Try again in {math.ceil(wait)} s.", unit, math.ceil(wait))
