"""Tries grammars out in a process that can be killed, before any worker is given one.

llguidance cannot be interrupted. A few kilobytes of grammar can keep it busy for hours, or overflow
its stack and so end the process that called it, in more ways than any check of ours could list.
"""

import hashlib
import json
import signal
import subprocess
import sys
import threading
from collections import deque
from itertools import compress
from multiprocessing import Pipe
from pathlib import Path

import psutil
from cachetools import LRUCache

from gateway.constraints import budget
from gateway.constraints.references import Schema, SchemaError

# Of processor time: for one grammar, and for all the trials of one request.
MOST_SECONDS, MOST_SECONDS_IN_ALL = 2, 5
# A trial that has worked this long gives way to the models.
_PROMPT_SECONDS, _NICENESS = 0.1, 10
_POLL_SECONDS = 0.02
_MOST_IDLE = 2
# Out of time, stack or memory. Any other end is no verdict on the grammar.
_OVER_A_LIMIT = (signal.SIGPROF, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)
_TOO_COMPLEX = (
    f"it is too complex: compiling may take {MOST_SECONDS} s and 2 GB, "
    "and rules or references may not nest thousands deep"
)


class _Host:
    def __init__(self) -> None:
        self._line, theirs = Pipe()
        script = Path(__file__).with_name("trial_host.py")
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", str(script), str(theirs.fileno()), str(MOST_SECONDS)],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # Ctrl-C must not end it under a request that is being allowed to finish.
                start_new_session=True,
            )
        self.has_given_way = False

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def run(self, task: str, text: str) -> tuple[str, str, float]:
        """The result, the error if there is none, and the time that it took."""
        self._line.send((task, text))
        began = None
        while not self._line.poll(_POLL_SECONDS):
            budget.check()
            worked = (process := psutil.Process(self._process.pid)).cpu_times().user
            began = worked if began is None else began
            if worked - began > _PROMPT_SECONDS and not self.has_given_way:
                process.nice(max(_NICENESS, process.nice()))
                self.has_given_way = True
        answer: tuple[str, str, float] = self._line.recv()
        return answer

    def close(self) -> int:
        """Its exit status, which is negative if a signal ended it."""
        self._line.close()
        self._process.kill()
        return self._process.wait()


_idle: deque[_Host] = deque()
# Errors by the grammar's digest. An agent sends the same tools on every turn.
_errors: LRUCache[bytes, str] = LRUCache(2**14)
_lock = threading.Lock()


class Trials:
    """Those of one request. Its methods raise SchemaError for what is beyond the limits."""

    def __init__(self) -> None:
        self._seconds = 0.0

    def error_in(self, source: str) -> str:
        """Why a grammar does not compile, or nothing if it does."""
        digest = hashlib.sha256(source.encode()).digest()
        with _lock:
            error = _errors.get(digest)
        if error is None:
            error = self._run("compile", source)[1]
            with _lock:
                _errors[digest] = error
        if error == _TOO_COMPLEX:
            raise SchemaError(error)
        return error

    def error_in_schema(self, schema: Schema) -> str:
        return self.error_in(json.dumps({"grammars": [{"json_schema": schema}]}))

    def to_lark(self, grammar: str) -> str:
        return self._result("to_lark", grammar)

    def matching(self, source: str, texts: list[str]) -> list[str]:
        """Those of `texts` that a grammar matches whole."""
        fits = json.loads(self._result("match", json.dumps([source, texts])))
        return list(compress(texts, fits))

    def _result(self, task: str, text: str) -> str:
        result, error = self._run(task, text)
        if error:
            raise SchemaError(error)
        return result

    def _run(self, task: str, text: str) -> tuple[str, str]:
        budget.check()
        if self._seconds > MOST_SECONDS_IN_ALL:
            raise SchemaError(f"the request's schemas take over {MOST_SECONDS_IN_ALL} s to compile")
        host, is_sound = _take_host(), False
        try:
            result, error, seconds = host.run(task, text)
            self._seconds += seconds
            is_sound = True
            return result, error
        except (EOFError, ConnectionError, psutil.NoSuchProcess):
            if -(status := host.close()) not in _OVER_A_LIMIT:
                raise RuntimeError(
                    f"the process that tries grammars exited with {status}"
                ) from None
            return "", _TOO_COMPLEX
        finally:
            if is_sound and not host.has_given_way and len(_idle) < _MOST_IDLE:
                _idle.append(host)
            else:
                host.close()


def _take_host() -> _Host:
    with _lock:
        while _idle:
            if (host := _idle.pop()).is_alive:
                return host
            host.close()
    return _Host()
