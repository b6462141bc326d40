"""Made-up text of a known length in tokens."""

import random
from typing import Any

Body = dict[str, Any]

_WORDS = """
river garden window market winter letter bridge forest engine harbor teacher village morning
kitchen mountain library station doctor island summer machine painter valley evening farmer
school ocean castle ticket music paper stone light water story money table horse cloud street
small quiet early bright heavy simple green ancient careful distant warm narrow busy fresh
builds carries follows opens finds watches brings keeps crosses needs holds makes shows leaves
""".split()  # noqa: SIM905 (easier to read than a list)


def words(rng: random.Random, count: int) -> str:
    """Each of these words is one token in common vocabularies."""
    return " ".join(rng.choices(_WORDS, k=count))
