"""Threads for work whose size a caller decides. Each owner has its own, and waits for no other."""

import logging
import os
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable

from backends.system.hardware import usable_cores

log = logging.getLogger(__name__)

_NAME = "lane"
_PROMPT_SECONDS, _NICENESS = 0.1, 10


class Lanes:
    def __init__(self, width: int | None = None) -> None:
        """`width` is how many of one owner's tasks run at once: by default, two to four."""
        self._width = width or max(2, min(4, usable_cores() // 2))
        self._waiting: dict[str, deque[Callable[[], None]]] = {}
        self._threads = Counter[str]()
        self._lock = threading.Lock()

    def submit(self, owner: str, task: Callable[[], None]) -> None:
        with self._lock:
            self._waiting.setdefault(owner, deque()).append(task)
            if self._threads[owner] < self._width:
                # A daemon, so that no task can keep the process from ending.
                threading.Thread(target=self._work, name=_NAME, args=[owner], daemon=True).start()
                self._threads[owner] += 1

    def _work(self, owner: str) -> None:
        while task := self._next(owner):
            try:
                task()
            except Exception:
                log.exception("a task failed")

    def _next(self, owner: str) -> Callable[[], None] | None:
        with self._lock:
            if waiting := self._waiting[owner]:
                return waiting.popleft()
            self._threads[owner] -= 1
            if not self._threads[owner]:
                del self._threads[owner], self._waiting[owner]
            return None


def give_way_if_busy() -> None:
    """Lowers the priority of a lane that has worked for a while, until that lane is empty.

    A model's compute threads wait for each other, so one that loses its core stalls them all.
    Only Linux has a priority for each thread.
    """
    is_lane = threading.current_thread().name == _NAME
    if is_lane and sys.platform == "linux" and time.thread_time() > _PROMPT_SECONDS:
        os.setpriority(os.PRIO_PROCESS, 0, max(_NICENESS, os.getpriority(os.PRIO_PROCESS, 0)))
