from pathlib import Path

from tests.surface.facts import facts


def test_all_that_a_release_offered_is_still_there(script):
    released = Path(__file__).with_name("released.txt").read_text().splitlines()
    assert sorted(set(released) - set(facts(script))) == []
