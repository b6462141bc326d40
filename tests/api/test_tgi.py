import json

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import GenerationError, ValidationError

from tests.support.scripted import PIECES, say
from tests.support.server import on_one_backend
from tests.support.wire import COUNTING, complete

PROMPT = COUNTING


def generate(server, prompt, path="", **options):
    return InferenceClient(server.origin + path, token="any").text_generation(prompt, **options)


@on_one_backend
def test_a_real_model_plain_streamed_and_under_a_grammar(server, reference_tokenizer):
    expected = complete(server, PROMPT, max_tokens=5, temperature=0).choices[0].text
    assert generate(server, PROMPT, max_new_tokens=5) == expected
    assert "".join(generate(server, PROMPT, max_new_tokens=5, stream=True)) == expected
    reply = generate(
        server, PROMPT, "/generate", max_new_tokens=5, details=True, decoder_input_details=True
    )
    assert [token.id for token in reply.details.prefill] == reference_tokenizer.encode(PROMPT)
    assert reference_tokenizer.decode([token.id for token in reply.details.tokens]) == expected
    assert (reply.details.finish_reason, reply.details.prefill[0].logprob) == ("length", None)
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    grammar = {"type": "json", "value": schema | {"type": "object", "additionalProperties": False}}
    assert json.loads(generate(server, PROMPT, grammar=grammar)).keys() == {"ok"}
    assert generate(server, PROMPT, grammar={"type": "regex", "value": r"\d{3}"}).isdigit()


def test_a_stream_has_an_event_for_each_token_and_the_last_has_the_rest(script):
    events = list(
        generate(script, say("é two", 0.15), "/generate_stream", stream=True, details=True)
    )
    assert [each.token.text for each in events] == ["", "é", " two", "<|im_end|>"]
    assert [each.token.special for each in events] == [False, False, False, True]
    assert [(each.index, each.generated_text) for each in events[2:]] == [(3, None), (4, "é two")]
    details = events[-1].details
    assert (details.finish_reason, details.generated_tokens) == ("eos_token", 4)
    assert details.input_length == len(say("é two", 0.15))


def test_a_stop_stays_in_the_text_as_in_tgi(script):
    prompt = say("one two three")
    reply = generate(
        script, prompt, stop=["e tw"], details=True, return_full_text=True, top_n_tokens=2
    )
    assert (reply.generated_text, reply.details.finish_reason) == (
        f"{prompt}one two",
        "stop_sequence",
    )
    assert [top[0]["id"] for top in reply.details.top_tokens] == [
        PIECES.index(b"one"),
        PIECES.index(b" two"),
    ]


def test_it_is_greedy_unless_asked_and_reports_the_seed_that_repeats_a_sample(script):
    options = {"max_new_tokens": 12, "details": True}
    assert generate(script, "Hi", **options).details.seed is None
    first, second = (generate(script, "Hi", do_sample=True, **options) for _ in range(2))
    again = generate(script, "Hi", do_sample=True, seed=first.details.seed, **options)
    assert again.generated_text == first.generated_text != second.generated_text
    best = generate(script, "Hi", best_of=3, temperature=1.5, **options).details
    means = [
        sum(t.logprob for t in s.tokens) / len(s.tokens) for s in (best, *best.best_of_sequences)
    ]
    assert (len(means), means) == (3, sorted(means, reverse=True))


def test_truncate_keeps_the_end(script):
    assert generate(script, "x" * 9000 + say("ok"), truncate=100) == "ok"


def test_errors_are_the_ones_that_its_client_knows(script):
    for options, cause in (({"typical_p": 0.5}, "typical_p"), ({"top_p": 7}, "top_p")):
        with pytest.raises(ValidationError, match=cause):
            generate(script, "Hi", **options)
    with pytest.raises(ValidationError, match="`inputs` has 9000 tokens"):
        generate(script, "x" * 9000)
    with pytest.raises(GenerationError, match="fell over"):
        list(generate(script, say("a☹"), stream=True))
