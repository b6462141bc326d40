"""Tells the SIGHUP of a terminal that has closed from one that someone has sent on purpose."""

import asyncio
import os
import signal
from collections.abc import Callable

# The shell may pass the signal on a moment before the terminal has gone.
_SETTLE_SECONDS = 0.5
# A terminal that went longer ago than this sent no signal, as after `disown`.
_LOOK_SECONDS, _RECENT_SECONDS = 1.0, 3.0


def has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


class Hangups:
    def __init__(self, on_request: Callable[[], object], on_close: Callable[[], object]) -> None:
        """Under `nohup`, a terminal that closes calls neither."""
        self._on_request, self._on_close = on_request, on_close
        self._outlasts_terminal = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        self._had_terminal = has_terminal()
        self._loop = asyncio.get_running_loop()
        self._loop.add_signal_handler(signal.SIGHUP, self._hear)
        self._look()

    def _look(self) -> None:
        if has_terminal():
            self._loop.call_later(_LOOK_SECONDS, self._look)
        else:
            self._loop.call_later(_RECENT_SECONDS, self._forget)

    def _forget(self) -> None:
        self._had_terminal = False

    def _hear(self) -> None:
        if self._had_terminal:
            self._loop.call_later(_SETTLE_SECONDS, self._judge)
        else:
            self._on_request()

    def _judge(self) -> None:
        if has_terminal():
            self._on_request()
        elif not self._outlasts_terminal:
            # The shell and the system may each send one.
            self._outlasts_terminal = True
            self._on_close()
