"""The process in which `trial.py` runs llguidance. The system ends it if a task runs away."""

import json
import resource
import signal
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

# Less than any thread of a worker has, so that what fits here fits there.
_STACK_BYTES = 3 * 2**19
_MEMORY_BYTES = 2**31
_BYTES, _LIMITS = LLTokenizer("byte"), LLParserLimits(verbose_errors=False)


def _compile(source: str) -> str:
    """Does what a worker will do before the first token."""
    matcher = LLMatcher(_BYTES, source, log_level=0, limits=_LIMITS)
    if matcher.is_error():
        # It may have stopped early, at a token of the model's own. This goes past those.
        LLMatcher.validate_grammar(source)
    else:
        matcher.consume_tokens(matcher.compute_ff_tokens())
        if not matcher.is_stopped():
            matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return ""


def _match(text: str) -> str:
    source, texts = json.loads(text)
    start = LLMatcher(_BYTES, source, log_level=0, limits=_LIMITS)

    def fits(data: bytes) -> bool:
        matcher = start.deep_copy()
        return matcher.try_consume_tokens(list(data)) == len(data) and matcher.is_accepting()

    return json.dumps([fits(each.encode()) for each in texts])


_TASKS = {"compile": _compile, "to_lark": any_to_lark, "match": _match}


def serve(line: Connection, most_seconds: float) -> None:
    while True:
        task, text = line.recv()
        began = time.process_time()
        # Nothing handles this timer's signal, so it ends the process even inside native code.
        signal.setitimer(signal.ITIMER_PROF, most_seconds)
        try:
            result, error = _TASKS[task](text), ""
        except BaseException as failure:  # A panic in Rust is not an Exception.
            result, error = "", " ".join(str(failure)[:300].split()) or type(failure).__name__
        line.send((result, error, time.process_time() - began))


if __name__ == "__main__":
    # A service manager signals every process at once, but running requests must finish first.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for limit, most in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_STACK, _STACK_BYTES),
        (resource.RLIMIT_DATA, _MEMORY_BYTES),
    ):
        # A limit that is lower already cannot be raised.
        with suppress(ValueError):
            resource.setrlimit(limit, (most, most))
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])), float(sys.argv[2]))
