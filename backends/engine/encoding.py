"""Encodes one image in slices of time, between the engine's steps.

One tile can take a CPU many seconds. So the tower runs on a thread that can be left in the middle
of a tile. The two threads take turns, since each would use every core.
"""

import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from backends.errors import BackendError
from backends.system.logs import explain

Encode = Callable[[Callable[[], None]], Iterable[Any]]


class _AbandonedError(Exception):
    pass


class Encoding:
    def __init__(self, encode: Encode, count: int) -> None:
        """`encode` starts at once, and runs beside the caller until it first pauses."""
        self.tiles: list[Any] = []
        self.error: BackendError | None = None
        self.is_done = False
        # Then the tower's buffers are in use, and no other image may have a turn.
        self.is_inside_a_tile = False
        self._is_abandoned = False
        self._deadline = 0.0
        self._resting, self._turn = threading.Event(), threading.Semaphore(0)
        # It ends with its image. While a second team of OpenMP threads exists, both are slower.
        threading.Thread(target=self._run, args=[encode, count], daemon=True).start()

    def is_ready(self, patience: float = 0.0) -> bool:
        """False while its pixels are being prepared."""
        return self._resting.wait(patience)

    def advance(self, seconds: float) -> None:
        """For one that is ready. It stops after a tile, or at the first pause after `seconds`."""
        if not self.is_done:
            self._deadline, self.is_inside_a_tile = time.monotonic() + seconds, True
            self._resting.clear()
            self._turn.release()
            self._resting.wait()

    def abandon(self) -> None:
        self._is_abandoned = True
        if self.is_inside_a_tile:
            self.advance(0)
        else:
            self._turn.release()

    def _run(self, encode: Encode, count: int) -> None:
        try:
            for embeddings in encode(self._pause):
                self.tiles.append(embeddings)
                if len(self.tiles) < count:
                    self._deadline, self.is_inside_a_tile = 0.0, False
                    self._pause()
        except BackendError as error:
            self.error = error
        except Exception as error:  # Such as a lack of memory. The other requests can go on.
            self.error = BackendError(f"the image could not be encoded: {explain(error)}")
        self.is_done, self.is_inside_a_tile = True, False
        self._resting.set()

    def _pause(self) -> None:
        if time.monotonic() >= self._deadline and not self._is_abandoned:
            self._resting.set()
            self._turn.acquire()
        if self._is_abandoned:
            raise _AbandonedError
