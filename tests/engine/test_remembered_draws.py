"""The memory that makes a seeded or greedy request repeat. All other tests turn it off."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from backends.base import Sampling
from backends.engine.seeds import REMEMBERED_CHOICES
from tests.support import scripted
from tests.support.accounts import ADMIN, new_key
from tests.support.driving import greedy, run
from tests.support.scripted import DRIFT, ScriptedRuntime
from tests.support.server import CHAT_MODEL, serving
from tests.support.wire import chat, complete

# An empty variable counts as absent, which leaves the choice to the file or the default.
UNSET = {"HEARTHGATE_REMEMBER_DRAWS": ""}


def drifting(folder, settings="", **variables):
    config = scripted.config(settings, 'aliases = ["chat"]')
    return serving(folder, config, "--api-key", ADMIN, **variables)


def reply(holder, **fields):
    return complete(holder, DRIFT, max_tokens=20, ignore_eos=True, **fields).choices[0].text


def test_a_seed_repeats_even_when_the_logits_do_not():
    engine = scripted.engine(ScriptedRuntime())
    requests = [
        greedy(DRIFT.encode(), count, sampling=Sampling(seed=seed), remember_draws=True)
        for seed, count in ((1, 20), (1, 30), (2, 30))
    ]
    pieces = [[score.piece for score in run(engine, each)[0].scores[0]] for each in requests]
    assert pieces[0] == pieces[1][:20] != pieces[2][:20]


@pytest.mark.parametrize(
    ("settings", "variables", "repeats"),
    [("", UNSET, True), ("remember_draws = false", UNSET, False), ("", {}, False)],
    ids=["default", "file", "variable"],
)
def test_it_is_on_unless_the_setting_turns_it_off(tmp_path, settings, variables, repeats):
    with drifting(tmp_path, settings, **variables) as server:
        holder = new_key(server)
        for fields in ({"temperature": 0}, {"temperature": 1, "seed": 5}):
            assert (reply(holder, **fields) == reply(holder, **fields)) == repeats
        assert reply(holder, temperature=1) != reply(holder, temperature=1)


def test_a_key_can_evict_its_own_draws_but_not_anothers(tmp_path):
    with drifting(tmp_path, **UNSET) as server:
        quiet, busy = new_key(server), new_key(server)
        first = {holder: reply(holder, temperature=0) for holder in (quiet, busy)}
        assert first[quiet] != first[busy] == reply(busy, temperature=0)
        for seed in range(REMEMBERED_CHOICES // 128):
            complete(busy, "a", n=128, seed=seed, max_tokens=1)
        assert reply(busy, temperature=0) != first[busy]
        assert reply(quiet, temperature=0) == first[quiet]


@pytest.mark.heavy
def test_a_quantised_model_repeats_its_samples_beside_other_traffic(tmp_path, home):
    config = f'[models.chat]\nsource = "{CHAT_MODEL}"\nbackend = "llama"\ncontext = 2048'
    with serving(tmp_path, config, home=home, **UNSET) as server:

        def samples():
            choices = chat(server, "Tell me a story.", n=4, seed=-3, max_tokens=32).choices
            return [choice.message.content for choice in choices]

        alone = samples()
        with ThreadPoolExecutor(4) as threads:
            others = threads.map(lambda at: chat(server, f"{at} x" * 20, max_tokens=8), range(4))
            assert samples() == alone
            assert len(set(alone)) == len(list(others)) == 4
