import time
from contextlib import contextmanager

import pytest


@pytest.fixture
def within(full):
    """A time limit, which only `make faults` holds to: a busy machine would miss it by chance."""

    @contextmanager
    def limit(seconds, what):
        start = time.monotonic()
        yield
        if full:
            print(f"\n{what}: {(taken := time.monotonic() - start):.2f} s")
            assert taken < seconds

    return limit
