"""How far a download or a conversion has come, for the terminal and for whoever listens."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from tqdm import tqdm

Status = Literal["downloading", "converting"]

_REPORT_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class Progress:
    status: Status
    file: str
    # In bytes. None for a step whose length is not known.
    completed: int | None = None
    total: int | None = None


# Not a context variable, since the hub's client reports from threads of its own.
_listeners: list[Callable[[Progress], None]] = []


@contextmanager
def reporting(listener: Callable[[Progress], None]) -> Iterator[None]:
    """`listener` hears of all of this process's downloads and conversions, on any thread."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def report(progress: Progress) -> None:
    for listener in _listeners:
        listener(progress)


def meter(status: Status, file: str) -> "type[tqdm[None]]":
    """A class of progress bar that counts bytes, and reports them even where it is not shown."""

    class Meter(tqdm):  # type: ignore[type-arg]
        def __init__(self, total: int | None = None, initial: int = 0, **_: object) -> None:
            look = {"desc": f"{status} {file}", "unit": "B", "unit_scale": True, "disable": None}
            super().__init__(total=total, initial=initial, **look)  # type: ignore[call-overload]
            self._completed, self._total, self._reported = initial, total, time.monotonic()
            report(Progress(status, file, initial, total))

        def update(self, n: float | None = 1) -> None:
            super().update(n)
            self._completed += int(n or 0)
            if (
                self._completed == self._total
                or time.monotonic() > self._reported + _REPORT_SECONDS
            ):
                self._reported = time.monotonic()
                report(Progress(status, file, self._completed, self._total))

        def update_transfer(self, *_: object, **__: object) -> None:
            """Without these two, the hub's client opens a second bar for the network's bytes."""

        set_transfer_postfix_str = update_transfer

    return Meter
