import re
from pathlib import Path

from tests.surface.facts import facts

_TAKES_ANY = re.compile(r"field \S+ may have \S+ {}")


def test_all_that_a_release_offered_is_still_there(script):
    released = Path(__file__).with_name("released.txt").read_text().splitlines()
    present = set(facts(script))
    # Each "-" line is followed by the "+" line that now offers as much, and more.
    pairs = Path(__file__).with_name("widened.txt").read_text().splitlines()
    successors = {old[2:]: new[2:] for old, new in zip(pairs[::2], pairs[1::2], strict=True)}
    released = [successors.get(each, each) for each in released]
    # A field that now takes any value takes all that it did.
    widened = tuple(each.removesuffix("{}") for each in present if _TAKES_ANY.fullmatch(each))
    assert [each for each in released if each not in present and not each.startswith(widened)] == []
