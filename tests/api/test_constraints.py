import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from backends.base import Grammar
from backends.engine import grammar as grammars
from tests.support import scripted
from tests.support.accounts import new_key
from tests.support.driving import greedy, run
from tests.support.grammars import for_schema
from tests.support.scripted import say
from tests.support.server import events, on_one_backend, wait_for
from tests.support.wire import CHAT, COMPLETIONS, chat, chat_stream, complete, joined, refused, user

PET = {
    "type": "object",
    "properties": {
        "species_of_the_animal": {"enum": ["cat", "dog"], "description": "Prefer what purrs"},
        "is_a_friendly_animal": {"type": "boolean"},
    },
    "required": ["species_of_the_animal", "is_a_friendly_animal"],
}


def formatted(schema, strict=True):
    details = {"name": "thing", "schema": schema, "strict": strict}
    return {"response_format": {"type": "json_schema", "json_schema": details}}


WILD = formatted(PET) | {"n": 4, "temperature": 2, "top_k": 0, "seed": 1, "ignore_eos": True}


def test_replies_fit_a_schema_however_they_are_sampled(server):
    for choice in chat(server, **WILD).choices:
        value = json.loads(choice.message.content)
        jsonschema.validate(value, PET)
        assert (choice.finish_reason, choice.message.content) == ("stop", json.dumps(value))


def test_samples_under_a_schema_are_the_same_when_streamed(script):
    reply, chunks = chat(script, **WILD), chat_stream(script, **WILD)
    for choice in reply.choices:
        jsonschema.validate(json.loads(choice.message.content), PET)
        assert joined(chunks, choice.index) == choice.message.content


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": r"\d{3}/[a-c]{2}"}, r"[0-9]{3}/[a-c]{2}"),
        ({"guided_choice": ["née", 'a "b"', "<|im_end|>"]}, r'née|a "b"|<\|im_end\|>'),
        ({"grammar": 'root ::= "x=" digit{2}\r\ndigit ::= [0-9]'}, "x=[0-9]{2}"),
        ({"guided_grammar": 'start: "(" WORD ")"\nWORD: /[a-z]{1,4}/'}, r"\([a-z]{1,4}\)"),
        ({"guided_json": '{"type": "boolean"}'}, "true|false"),
        ({"structured_outputs": {"choice": [" yes", " no"]}}, " yes| no"),
        ({"structured_outputs": {"json": {"const": [1, "é"]}}}, r'\[1, "é"\]'),
    ],
)
@pytest.mark.heavy
def test_each_kind_of_constraint_holds_on_both_routes(server, fields, pattern):
    texts = [choice.message.content for choice in chat(server, n=3, seed=1, **fields).choices]
    texts += [choice.text for choice in complete(server, "Answer:", n=3, seed=1, **fields).choices]
    assert all(re.fullmatch(pattern, text) for text in texts), texts


def test_json_object_ends_at_its_closing_brace(script):
    [choice] = chat(
        script, say('{"a": [1]}   \n more'), response_format={"type": "json_object"}
    ).choices
    assert (choice.message.content, choice.finish_reason) == ('{"a": [1]}', "stop")


@on_one_backend
def test_forced_text_keeps_usage_limits_and_logprobs_right(server, reference_tokenizer):
    # The bias settles each free choice, so that rounding cannot.
    wanted = json.dumps(dict(zip(PET["required"], ["cat", True], strict=True)))
    bias = dict.fromkeys(reference_tokenizer.encode(wanted), 100)
    fields = formatted(PET) | {"temperature": 0, "logit_bias": bias}
    plain, scored = chat(server, **fields), chat(server, logprobs=True, top_logprobs=1, **fields)
    entries, content = scored.choices[0].logprobs.content, plain.choices[0].message.content
    assert "".join(entry.token for entry in entries) == content
    assert plain.usage.completion_tokens == scored.usage.completion_tokens == len(entries)
    # They are the model's own, so forced text is not simply certain.
    assert min(entry.logprob for entry in entries[:5]) < -0.1
    for limit in (1, 3, len(entries) - 1, len(entries)):
        for logprobs in (False, True):
            cut = chat(server, max_tokens=limit, logprobs=logprobs, **fields)
            assert cut.choices[0].message.content == "".join(e.token for e in entries[:limit])
            assert cut.choices[0].finish_reason == ("stop" if limit == len(entries) else "length")
            assert cut.usage.completion_tokens == limit
    stopped = chat(server, stop="of_the", **fields)
    assert stopped.choices[0].message.content == '{"species_'
    assert stopped.usage.completion_tokens < 9


def test_forced_text_needs_no_pass_of_its_own():
    runtime = scripted.ScriptedRuntime()
    [outcome] = run(
        scripted.engine(runtime), greedy([1], 100, logprobs=None, compiled=for_schema(PET)[0])
    )
    jsonschema.validate(json.loads(outcome.texts[0]), PET)
    assert len(runtime.passes) == 3


@on_one_backend
def test_the_model_is_told_the_schema_where_the_cache_keeps_it(server):
    body = {"messages": user("Hi"), **formatted(PET)}
    ids = server.http.post("/tokenize", json=body).json()["tokens"]
    prompt = server.http.post("/detokenize", json={"tokens": ids}).json()["prompt"]
    assert prompt.index("Prefer what purrs") < prompt.index("Hi")
    chat(server, "One", max_tokens=1, **formatted(PET))
    usage = chat(server, "Two", max_tokens=1, **formatted(PET)).usage
    assert usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens < 10


def test_an_unenforceable_keyword_is_a_400_under_strict_and_a_header_otherwise(script):
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    assert "`uniqueItems`" in refused(script, **formatted(schema))["message"]
    for stream in (False, True):
        body = {"model": "chat", "messages": user(say("[1]")), "stream": stream}
        response = script.http.post(CHAT, json=body | formatted(schema, strict=False))
        assert (response.status_code, response.headers["x-unenforced-keywords"]) == (
            200,
            "uniqueItems",
        )


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"guided_regex": "(a"}, "guided_regex"),
        ({"guided_regex": "a" * 2**18}, "guided_regex"),
        ({"grammar": "root ::= missing"}, "grammar"),
        ({"grammar": "start: " + "(" * 5000 + '"a"' + ")" * 5000}, "grammar"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_json": {"$ref": "#"}}, "guided_json"),
        ({"guided_json": {"type": "text"}}, "guided_json"),
        ({"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}, "guided_json"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "only one"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
    ],
    ids=range(10),
)
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_a_broken_constraint_is_a_400_and_other_streams_go_on(script, fields, named, path):
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(chat, script, say("abc", delay=0.02))
        assert named in refused(script, path, stream=True, **fields)["message"]
        assert other.result().choices[0].message.content == "abc"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"guided_regex": "[ab](x{100}){999}"}, "too complex"),
        ({"grammar": "start: /[ab]{3}/ A\nA: /a+/ & /b+/"}, "no text can follow"),
        ({"grammar": 'start: /[ab]{3}/ x\nx: "a" x'}, "never ends"),
    ],
)
def test_a_grammar_that_fails_in_mid_reply_is_the_callers_fault(script, fields, cause):
    body = {"model": "chat", "messages": user("Hi"), "max_tokens": 9, "stream": True} | fields
    streamed = events(script.http.post(CHAT, json=body).text)[-1]["error"]
    for error in (streamed, refused(script, max_tokens=9, **fields)):
        assert (error["type"], error["code"]) == ("invalid_request_error", "invalid_grammar")
        assert cause in error["message"]


def test_the_grammar_cache_is_bounded():
    compiler = grammars.Compiler(scripted.ScriptedTokenizer())
    sources = [Grammar(f'start: "{number}"') for number in range(grammars.CACHED_GRAMMARS + 1)]
    for source in [*sources[:-1], sources[0], sources[-1]]:
        compiler.compile(source)
    assert [compiler.cached(source) is None for source in sources[:3]] == [False, True, False]


def test_a_grammar_that_is_still_compiling_holds_no_other_key_up(team):
    """The scripted tokenizer does not return from this forced text until the file appears."""
    gate, one, other = team.folder / "gate", new_key(team), new_key(team)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(chat, one, guided_choice=[f"[wait {gate}]"])
        wait_for(gate.with_suffix(".waiting").exists)
        assert chat(other, say("yes"), guided_regex="yes|no!").choices[0].message.content == "yes"
        assert not slow.done()
        gate.touch()
        assert slow.result().choices[0].finish_reason == "stop"
