"""Whatever is drafted, the reply is the one that would have come without."""

import re
from array import array
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from backends.base import Adapter, Generate, Grammar, Sampling
from backends.engine.drafts.following import Lookup, Prediction
from backends.engine.drafts.model import DraftModel
from backends.engine.drafts.pricing import Pricing
from backends.engine.grammar import Compiler
from backends.engine.sequence import Sequence
from tests.support import scripted
from tests.support.driving import Eager, finish, greedy, run
from tests.support.runtimes import CAPACITY, RUNTIMES
from tests.support.scripted import PIECES, ScriptedRuntime, say

GRAMMAR = Compiler(scripted.ScriptedTokenizer()).compile(
    Grammar('start: (/[a-c]{1,3}/ " forced text " /[0-2]/)+')
)


class Forgetful(ScriptedRuntime):
    """Wrong about a fifth of the tokens of the model that it drafts for."""

    def forward(self, chunks):
        logits = super().forward(chunks)
        logits[logits[:, 0] > 2.5] *= -1
        return logits * 10


def speculating(runtime, context=256, small=None):
    engine = scripted.engine(runtime, context)
    speculator = engine.speculator
    speculator.most, speculator.looks_up, speculator._pricing = 6, True, Eager()
    speculator.model = small and DraftModel(small, context, len(PIECES))
    return engine


def tokens_of(outcome):
    return [PIECES.index(score.piece) for score in outcome.scores[0]]


def plainly(request, context=256):
    return run(scripted.engine(ScriptedRuntime(), context), request)[0]


_requests = st.builds(
    greedy,
    st.lists(st.integers(97, 99), min_size=1, max_size=20),
    max_tokens=st.integers(0, 40),
    n=st.integers(1, 2),
    logprobs=st.sampled_from([None, 1]),
    compiled=st.sampled_from([None, GRAMMAR]),
    stop=st.sampled_from([[], ["b f"], ["a"]]),
    adapter=st.sampled_from([None, None, Adapter("x", "", "")]),
    sampling=st.sampled_from(
        [
            Sampling(temperature=0),
            Sampling(temperature=0, frequency_penalty=2, repetition_penalty=1.5),
            Sampling(seed=1, top_k=3, presence_penalty=1),
        ]
    ),
)


@settings(max_examples=90)
@given(
    plan=st.lists(st.tuples(_requests, st.integers(0, 45), st.integers(0, 4)), max_size=4),
    capacity=st.sampled_from([64, 90, 1000]),
    with_model=st.booleans(),
    kind=st.sampled_from([{}, *scripted.CACHE_KINDS[2:]]),
)
def test_any_drafts_in_any_traffic_change_no_reply(plan, capacity, with_model, kind):
    runtime = ScriptedRuntime(capacity, **kind)
    small = Forgetful(capacity, **kind) if with_model else None
    engine, events = speculating(runtime, 64, small), []
    for job, (request, edit, steps) in enumerate(plan):
        prediction = tokens_of(plainly(replace(request, logprobs=0), 64))
        prediction[edit : edit + 2] = [1]
        engine.add(job, replace(request, prediction=prediction * (edit % 3 > 0)), 0.0)
        for _ in range(steps):
            events += engine.step() if engine.busy else []
    for job, outcome in finish(engine, events).items():
        alone = plainly(plan[job][0], 64)
        assert (outcome.error, outcome.texts, outcome.scores) == (None, alone.texts, alone.scores)
        assert outcome.usage.completion_tokens == alone.usage.completion_tokens
    load = engine.load()
    assert (load.cache_running, load.cache_parked) == (0, runtime.used)


@pytest.mark.parametrize("source", ["prediction", "lookup", "model"])
@pytest.mark.parametrize("kind", [{}, scripted.CACHE_KINDS[-1]], ids=["full", "hybrid"])
def test_each_source_saves_steps(source, kind):
    text = "the quick brown fox jumps over a lazy dog, and back"
    prompt = (text + say(text) if source == "lookup" else say(text)).encode()
    runtime = ScriptedRuntime(batch_tokens=512, **kind)
    engine = speculating(runtime, 512, ScriptedRuntime(**kind) if source == "model" else None)
    prediction = list(text.encode()) if source == "prediction" else []
    [outcome] = run(engine, greedy(prompt, 99, ignore_eos=False, prediction=prediction))
    assert outcome.texts[0] == text
    assert len(runtime.passes) < len(text) / 3


def test_a_hybrid_draft_model_goes_back_only_to_its_last_right_token():
    kind = scripted.CACHE_KINDS[-1]
    engine = speculating(ScriptedRuntime(), small=(small := Forgetful(**kind)))
    run(engine, greedy(range(100), 120))
    assert engine.load().drafted_tokens - engine.load().kept_drafts > 20
    assert max(len(c.tokens) for chunks in small.passes for c in chunks if c.start >= 100) < 10


def test_a_half_read_prompt_does_not_hold_up_anothers_drafts():
    model = DraftModel(ScriptedRuntime(), 1024, len(PIECES))
    texts = [array("i", list(text)) for text in (b"x" * 900, say("abcdef").encode())]
    long, short = (Sequence(text, text, len(text) - 1) for text in texts)
    assert model.draft({long: 1}) == {long: []}
    assert model.draft({short: 4}) == {short: list(b"abcd")}


@pytest.mark.heavy
def test_the_sampled_distribution_is_unchanged():
    chances = np.array([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6], [0.5, 0.4, 0.1]])

    class Chain(ScriptedRuntime):
        def forward(self, chunks):
            logits = np.full_like(super().forward(chunks), -np.inf)
            last = [token for c in chunks for token in c.tokens[len(c.tokens) - c.rows :]]
            logits[:, 97:100] = np.log(chances[np.array(last, int) - 97])
            return logits

    engine, counts = speculating(Chain(max_running=2)), Counter()
    for seed in range(16):
        options = {"prediction": list(b"abca"), "remember_draws": False}
        request = Generate([[97]], Sampling(seed=seed), 128, 3, **options)
        counts.update(run(engine, request)[0].texts.values())
    paths = list(np.ndindex(3, 3, 3))
    expected = [2048 * chances[0, a] * chances[a, b] * chances[b, c] for a, b, c in paths]
    seen = [counts[bytes(97 + each for each in path).decode()] for path in paths]
    assert 1000 < engine.load().kept_drafts < engine.load().drafted_tokens - 1000
    assert chisquare(seen, expected).pvalue > 0.01


@pytest.mark.parametrize("name", [name for name in RUNTIMES if name != "scripted"])
def test_a_real_cache_forgets_wrong_drafts(name, tmp_path_factory):
    plain, fast = (RUNTIMES[name](tmp_path_factory.mktemp("runtime")) for _ in range(2))
    request = greedy(range(20, 50), 80, sampling=Sampling(temperature=0, logit_bias=BYTES_ONLY))
    expected = run(scripted.engine(plain, CAPACITY), request)[0]
    prediction = [5 if at % 11 == 10 else token for at, token in enumerate(tokens_of(expected))]
    engine = speculating(fast, CAPACITY)
    [outcome] = run(engine, replace(request, prediction=prediction))
    assert 30 < engine.load().kept_drafts < engine.load().drafted_tokens
    logprobs = [[score.logprob for score in each.scores[0]] for each in (outcome, expected)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=0.05)


BYTES_ONLY = dict.fromkeys(range(10, 250), 100.0)


def numbered(text):
    return array("i", (int.from_bytes(word[:3].encode()) for word in re.findall(r"\S+", text)))


ORIGINAL = "a b c d e f g h i j k l m n o p q r s t u v w x y z"


@pytest.mark.parametrize(
    ("reply", "following", "counts"),
    [
        ("", "a b", (0, 26)),
        ("Sure, here: a b c", "d e", (3, 23)),
        ("a b c NEW NEW d e", "f g", (5, 21)),
        ("a b c NEW e f", "g h", (5, 21)),
        ("a b c d u v w", "x y", (7, 19)),
        ("s t u v w c d e f", "g h", (9, 17)),
    ],
)
def test_a_prediction_finds_its_place_after_an_edit(reply, following, counts):
    prediction = Prediction(numbered(ORIGINAL), 0)
    prediction.see(numbered(reply))
    assert (prediction.guess(2)[0], prediction.counts) == (numbered(following).tolist(), counts)


def test_lookup_prefers_a_longer_match_and_is_not_fooled_by_unaligned_bytes():
    lookup = Lookup(tokens := numbered("a b c ONE x b c TWO a b c"), len(tokens))
    lookup.see(tokens)
    assert lookup.guess(1)[0] == numbered("ONE").tolist()
    lookup = Lookup(tokens := array("i", [256, 512, 0, 7, 1, 2]), len(tokens))
    lookup.see(tokens)
    assert lookup.guess(1) == ([], [])


def drafts_taken(load, fixed, per_token, chance):
    """Per stream, once the prices of such a machine have been learnt."""
    pricing, chances, taken = Pricing(), [chance**n for n in range(1, 17)] * load, []
    for _ in range(200):
        least = pricing.choose(load, chances, uses_model=False)
        taken.append(sum(each >= least for each in chances) if least else 0)
        pricing.learn(load, taken[-1], fixed + per_token * (load + taken[-1]), uses_model=False)
    return np.median(taken[100:]) / load


def test_the_length_of_a_draft_follows_the_gain_and_the_load():
    assert (
        drafts_taken(1, 7, 2, 0.97) > drafts_taken(1, 7, 2, 0.6) > drafts_taken(1, 7, 2, 0.15) == 0
    )
    assert drafts_taken(1, 7, 2, 0.8) > drafts_taken(16, 7, 2, 0.8) == 0
    assert (
        drafts_taken(1, 7, 0.1, 0.8) > drafts_taken(1, 7, 2, 0.8) > drafts_taken(1, 0, 2, 0.8) == 0
    )
