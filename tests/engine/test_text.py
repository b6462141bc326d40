import re
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.engine.stops import TextStream
from backends.escaping import BREAK, Escaper, any_of, unescape
from tests.support.scripted import say
from tests.support.wire import complete

_words = st.text("abé🦔", min_size=1, max_size=4)


@settings(max_examples=400)
@given(text=st.text("abé🦔", max_size=14), stops=st.lists(_words, max_size=3), data=st.data())
def test_text_is_cut_at_the_first_stop_wherever_its_bytes_are_split(text, stops, data):
    expected = text
    for end in range(len(text), 0, -1):
        if matched := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(map(len, matched))]

    stream, rest, sent = TextStream(stops), text.encode(), ""
    while rest and not stream.stopped:
        size = data.draw(st.integers(1, 6))
        sent += stream.push(rest[:size])[0]
        rest = rest[size:]
    assert sent + stream.flush()[0] == expected


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([b"a", b"\xf0", b"\x9f\xa6", b"\x94", b"\xc3", b"\xa9", b"\xff", b""]))
)
def test_any_bytes_decode_as_they_would_whole(pieces):
    stream = TextStream([])
    sent = "".join(stream.push(piece)[0] for piece in [*pieces, b"."])
    assert sent == b"".join([*pieces, b"."]).decode(errors="replace")


def test_only_text_that_could_begin_a_stop_is_held():
    stream = TextStream(["aab"])
    assert [stream.push(piece)[0] for piece in (b"xa", b"aa", b"c")] == ["x", "a", "aac"]


@pytest.mark.parametrize(
    ("stops", "text", "matched"),
    [
        (["<|go|>"], "a\n", "<|go|>"),
        (["\n<|go|>us"], "a", "\n<|go|>us"),
        (["<|go|>system", "<|go|>user<|go|>!"], "a\nuser", None),
        (["go", "|", "\nu"], "a", "\nu"),
    ],
)
def test_a_stop_can_spell_a_hidden_token_which_is_never_sent(stops, text, matched):
    stream, sent = TextStream(stops), ""
    for piece, hidden in [(b"a\n", ""), (b"", "<|go|>"), (b"user", ""), (b"", "<|go|>")]:
        sent += "" if stream.stopped else stream.push(piece, hidden=hidden)[0]
    assert (sent + stream.flush()[0], stream.matched) == (text, matched)


def test_a_reply_ends_at_a_stop_that_spells_a_control_token(script):
    prompt = say("one<|im_start|> two")
    texts = [complete(script, prompt, stop=stop).choices[0].text for stop in ([], ["<|im_start|>"])]
    assert texts == ["one two", "one"]


def test_the_space_that_opens_a_sentencepiece_reply_is_dropped_once():
    stream = TextStream([], strip_space=True)
    assert [stream.push(piece)[0] for piece in (b"", b" a", b" b")] == ["", "a", " b"]


@given(st.lists(st.sampled_from(["<a>", "<<", "<", "a", ">", "aba", "b", *BREAK, BREAK])))
def test_escaping_hides_every_control_token_and_loses_nothing(parts):
    text, control = "".join(parts), ["<a>", "<<", "aba"]
    escaped = Escaper(control).escape(text)
    assert not any(token in escaped for token in control)
    assert unescape(escaped) == text


@given(st.text("<a>b", max_size=30), st.integers(1, 5))
def test_a_long_text_is_escaped_in_slices_as_it_would_be_whole(text, size):
    escaper = Escaper(["<a>", "<<", "abab"])
    whole = escaper.escape(text)
    with patch("backends.escaping._SLICE", size):
        assert escaper.escape(text) == whole


@given(words=st.lists(st.text("a.(", min_size=1, max_size=4)), text=st.text("a.(", max_size=6))
def test_the_trie_pattern_matches_the_longest_word(words, text):
    match = re.match(any_of(words), text)
    assert (match and match[0]) == max(filter(text.startswith, words), key=len, default=None)
