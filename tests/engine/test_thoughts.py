"""The engine's closing of a thought, beside everything else that decides a reply's tokens."""

from dataclasses import replace

import pytest

from backends.base import Sampling, Thinking
from backends.engine.thought import Thought, kept_for_answer
from tests.support import scripted
from tests.support.driving import Eager, Steady, assert_idle, greedy, run
from tests.support.grammars import compiled
from tests.support.scripted import DRIFT, say

CLOSING = "\n</think>\n\n"
OPEN = Thinking("", ("</think>",), CLOSING)
TOKENIZER = scripted.ScriptedTokenizer()


def scripted_request(reply, max_tokens=200, grammar=None, **limits):
    prompt = TOKENIZER.encode(f"{say(reply)}<|im_start|>assistant\n", False)
    options = {"ignore_eos": False, "logprobs": None, "compiled": grammar and compiled(grammar)}
    return greedy(prompt, max_tokens, thinking=replace(OPEN, **limits), **options)


def written(request):
    [outcome] = run(scripted.engine(scripted.ScriptedRuntime()), request)
    return outcome.texts[0]


@pytest.mark.parametrize(
    ("reply", "limits", "expected"),
    [
        ("abcdef</think>\n\nX", {}, f"abc{CLOSING}X"),
        ("\n<think>abcdef</think>\n\nX", {"opener": "<think>"}, f"\n<think>abc{CLOSING}X"),
        ("ab🌧🌧</think>\n\nX", {}, f"ab🌧{CLOSING}X"),
        ("Say <think>abcdef", {"opener": "<think>"}, None),
        ("a<f>bcdefgh", {"ends": ("</think>", "<f>")}, None),
    ],
    ids=["open", "opener", "whole-characters", "no-thought", "another-end"],
)
def test_where_a_budget_cuts(reply, limits, expected):
    assert written(scripted_request(reply, budget=3, **limits)) == (expected or reply)


def test_a_hybrid_closes_its_thought_in_the_middle_of_a_draft():
    engine = scripted.engine(runtime := scripted.ScriptedRuntime(**scripted.CACHE_KINDS[-1]))
    engine.speculator.most, engine.speculator._pricing = 6, Eager()
    reply, grammar = "abcdef</think>\n\nX, forced", 'start: /[^X]*X/ ", forced"'
    request = scripted_request(reply, grammar=grammar, budget=3)
    [outcome] = run(engine, replace(request, prediction=list(reply.encode())))
    assert outcome.texts[0] == f"abc{CLOSING}X, forced"
    assert engine.speculator.kept < engine.speculator.drafted
    assert_idle(engine, runtime)


def test_a_closer_that_the_model_has_begun_is_not_written_twice():
    assert written(scripted_request("abc</think>\n\nX", budget=5)) == "abc</think>\n\nX"


def test_the_closing_has_none_of_the_spaces_that_a_tokenizer_adds():
    class Spacing(scripted.ScriptedTokenizer):
        def encode(self, text, add_special):
            return super().encode(" " + text.replace("[ARGS]", "[ARGS] "), add_special)

    thought = Thought(replace(OPEN, closing="\nSo be it.[ARGS]\n"), Spacing(), [], 100)
    assert TOKENIZER.decode(thought.closing) == "\nSo be it.[ARGS]\n"


def test_a_grammar_takes_as_much_of_the_closing_as_it_allows():
    grammar = 'start: thought "\\n" /CALL[0-9]/\nthought[lazy]: /(?s:.*)/ "</think>"'
    request = scripted_request("abcdef</think>\nCALL7", grammar=grammar, budget=3)
    assert written(request) == "abc\n</think>\nCALL7"
    assert written(scripted_request("abcdef", grammar="start: /[a-f]{6}/", budget=3)) == "abcdef"


@pytest.mark.parametrize(("room", "kept"), [(100, 50), (600, 256), (4000, 1000), (10**5, 4096)])
def test_the_answers_share_of_the_room(room, kept):
    assert kept_for_answer(room) == kept


@pytest.mark.parametrize(
    ("limit", "budget", "thought"), [(100, None, 39), (100, 80, 80), (9, 3, 9)]
)
def test_room_is_kept_unless_the_caller_has_shared_it_or_there_is_none(limit, budget, thought):
    reply = "a" * 150 + "</think>\n\n" + "b" * 150
    text = written(scripted_request(reply, limit, budget=budget, keep_answer_room=True))
    assert (text.count("a"), len(text)) == (thought, limit)


def test_the_end_of_the_context_is_a_limit_too():
    request = scripted_request("a" * 400 + "</think>\n\nX", None, keep_answer_room=True)
    assert written(request).endswith(f"a{CLOSING}X")


@pytest.mark.parametrize("logprobs", [None, 1])
def test_samples_are_the_same_with_guesses_and_in_a_full_cache(logprobs):
    sampling = Sampling(seed=3, frequency_penalty=0.5)
    request = greedy([1, 2], 40, n=3, sampling=sampling, logprobs=logprobs)
    request = replace(request, thinking=replace(OPEN, budget=9))
    [plain] = run(scripted.engine(scripted.ScriptedRuntime()), request)
    assert all(CLOSING in text for text in plain.texts.values())
    assert len(set(plain.texts.values())) == 3
    [free] = run(
        scripted.engine(scripted.ScriptedRuntime()), replace(request, thinking=None, logprobs=0)
    )
    guessing = scripted.engine(runtime := scripted.ScriptedRuntime())
    guessing.speculator.most, guessing.speculator._pricing = 8, Steady()
    # The guesses go on where the thought is cut.
    [guessed] = run(guessing, replace(request, prediction=[each.token for each in free.scores[0]]))
    assert guessing.speculator.kept
    assert_idle(guessing, runtime)
    [tight] = run(scripted.engine(scripted.ScriptedRuntime(capacity=60), context=60), request)
    assert guessed.texts == tight.texts == plain.texts
    assert guessed.scores == plain.scores
    assert plain.usage.completion_tokens == 3 * 40


def test_a_seed_repeats_and_does_not_carry_a_cut_over_to_a_longer_limit():
    engine = scripted.engine(scripted.ScriptedRuntime())
    request = greedy(DRIFT.encode(), 40, remember_draws=True)
    request = replace(request, thinking=replace(OPEN, keep_answer_room=True))
    first, longer, again = (run(engine, replace(request, max_tokens=n))[0] for n in (40, 200, 40))
    assert first.texts == again.texts
    assert longer.texts[0].index(CLOSING) > 4 * first.texts[0].index(CLOSING)
