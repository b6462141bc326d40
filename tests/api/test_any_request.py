import codecs
import json

import jsonschema
import openai
import psutil
import pytest
from openai.types import Model

from tests.support.scripted import say
from tests.support.server import CHAT_MODEL, events, on_one_backend
from tests.support.wire import CHAT, COMPLETIONS, EMBEDDINGS, chat, embed, error, refused, user


def test_unknown_routes_and_methods_get_error_objects(script):
    assert "/v1" in error(script.http.post("/chat/completions"), 404)["message"]
    assert "POST" in error(script.http.get(CHAT), 405)["message"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b"{'model': 1}", "not valid JSON"),
        (b'{"model": "chat", "temperature": NaN}', "not valid JSON"),
        (b"[" * 100_000, "recursion limit"),
        (b'{"model": "\xff"}', "UTF-8"),
        (b"[1]", "JSON object"),
        (b"null", "JSON object"),
    ],
    ids=range(7),
)
def test_a_body_that_is_not_a_json_object_is_refused(script, body, cause):
    assert cause in error(script.http.post(CHAT, content=body), 400)["message"]


def test_a_body_with_a_bom_and_curls_content_type_is_read(script):
    body = codecs.BOM_UTF8 + json.dumps({"model": "chat", "messages": user(say("ok"))}).encode()
    headers = {"content-type": "application/x-www-form-urlencoded"}
    reply = script.http.post(CHAT, content=body, headers=headers).json()
    assert reply["choices"][0]["message"]["content"] == "ok"


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit_is_refused(script, chunked):
    parts = [b" " * 2**20] * 33
    response = script.http.post(CHAT, content=iter(parts) if chunked else b"".join(parts))
    assert "max_body_mb" in error(response, 413)["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": 3}, "temperature"),
        ({"top_p": -0.1}, "top_p"),
        ({"top_k": 2**70}, "top_k"),
        ({"seed": 2**64}, "seed"),
        ({"n": 0}, "n"),
        ({"n": 129}, "n"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"stop": [1]}, "stop"),
        ({"stop": "x" * 2000}, "stop"),
        ({"logit_bias": {"a": 1}}, "logit_bias.a"),
        ({"logit_bias": {"1": 101}}, "logit_bias.1"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"model": None}, "model"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "pirate", "content": "Arr"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": user(5)}, "messages[0].content"),
        ({"messages": user([{"type": "text"}])}, "messages[0].content[0].text"),
        ({"chat_template_kwargs": {"messages": 1}}, "chat_template_kwargs"),
    ],
)
def test_a_bad_field_is_named_in_the_message(script, fields, param):
    detail = refused(script, **fields)
    assert (detail["param"], detail["type"]) == (param, "invalid_request_error")
    assert param in detail["message"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"audio": {"voice": "alloy", "format": "wav"}}, "audio"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "x"}}])}, "only text"),
        ({"messages": user([{"type": "input_audio", "input_audio": {}}])}, "input_audio"),
        ({"path": COMPLETIONS, "best_of": 3}, "best_of"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(script, fields, named):
    detail = refused(script, **fields)
    assert named in detail["message"]
    assert detail["code"] == "unsupported_parameter"


def test_nulls_empty_lists_and_unknown_fields_count_as_absent(script):
    nulls = dict.fromkeys(
        ["n", "stop", "stream", "stream_options", "logit_bias", "temperature", "audio", "seed"]
    )
    message = {"role": "user", "content": say("fine"), "name": None, "tool_calls": [], "mood": 1}
    harmless = {"tools": [], "modalities": ["text"], "response_format": {"type": "text"}}
    reply = chat(script, [message], **nulls, **harmless, store=False, stop_token_ids=[], novel={})
    assert reply.choices[0].message.content == "fine"


@on_one_backend
def test_an_unknown_model_lists_the_ids(server):
    with pytest.raises(openai.NotFoundError, match="chat, gpt-4o-mini, embed") as raised:
        server.client.chat.completions.create(model="gpt-5", messages=user("Hi"))
    assert raised.value.code == "model_not_found"
    assert error(server.http.get("/v1/models/a/b"), 404)["code"] == "model_not_found"


@on_one_backend
def test_a_model_of_the_other_kind_points_to_the_right_one(server):
    assert "use chat" in refused(server, model="embed")["message"]
    assert "use embed" in refused(server, EMBEDDINGS, model="chat")["message"]


@pytest.mark.parametrize("stream", [False, True])
@on_one_backend
def test_a_prompt_beyond_the_context_is_refused_with_both_counts(server, stream):
    messages = user("word " * 3000)
    count = server.http.post("/tokenize", json={"messages": messages}).json()["count"]
    detail = refused(server, messages=messages, stream=stream)
    assert detail["code"] == "context_length_exceeded"
    for words in ("prompt is too long", "exceeds the context window", f" {count} ", " 2048 "):
        assert words in detail["message"]


@on_one_backend
def test_a_huge_prompt_is_refused_without_being_counted(server):
    detail = refused(server, COMPLETIONS, prompt="x" * 10**7)
    assert (detail["code"], "at least" in detail["message"]) == ("context_length_exceeded", True)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"logit_bias": {"49152": 1}}, "49152"),
        ({"logit_bias": {"-1": 1}}, "-1"),
        ({"stop_token_ids": [10**30]}, "stop_token_ids"),
        ({"path": COMPLETIONS, "prompt": [1, 49152]}, "49152"),
        ({"path": COMPLETIONS, "prompt": [[1], [-5]]}, "prompt[1]"),
        ({"path": COMPLETIONS, "prompt": [1, "a"]}, "list of token ids"),
        ({"path": COMPLETIONS, "prompt": ""}, "empty"),
        ({"path": COMPLETIONS, "prompt": [[1], []]}, "empty"),
        ({"path": "/detokenize", "tokens": [49152]}, "49152"),
    ],
    ids=range(9),
)
def test_input_that_would_break_the_model_is_refused_and_others_go_on(server, fields, cause):
    workers = server.workers
    assert cause in refused(server, **fields)["message"]
    assert chat(server, max_tokens=1).usage.completion_tokens == 1
    assert server.workers == workers


def test_models_are_listed_without_slashes_and_described(server, backend):
    listed = [Model.model_validate(each) for each in server.http.get("/v1/models").json()["data"]]
    assert [model.id for model in listed][:3] == ["chat", "gpt-4o-mini", "embed"]
    model = server.client.models.retrieve("gpt-4o-mini")
    assert (model.alias_of, model.backend, model.architecture) == ("chat", backend, "llama")
    assert (model.parameters, model.context) == (134_515_008, 2048)
    sizes = {"llama": ("Q8_0", 143), "torch": ("F32", 538)}
    assert (model.quantization, round(model.bytes / 1e6)) == sizes[backend]
    assert server.client.models.retrieve("embed").dimensions == 384


@pytest.mark.parametrize("name", ["gpt-4o-mini", CHAT_MODEL, "SmolLM2-135M-Instruct"])
@on_one_backend
def test_a_model_answers_to_its_aliases_and_its_source(server, name):
    assert chat(server, model=name, max_tokens=1).model == name


def test_the_list_gives_the_context_under_each_name_that_clients_look_for(script):
    listed = script.http.get("/v1/models").json()
    names = "context_length", "context_window", "max_context_length", "max_model_len"
    assert [listed["data"][0][name] for name in names] == [4096] * 4
    assert {"chat", "tools", "insert"} <= set(listed["data"][0]["capabilities"])
    assert listed["models"] == []


def test_every_reply_has_its_own_request_id(script):
    replies = [script.client.completions.create(model="chat", prompt=say("a")) for _ in range(2)]
    assert len({reply._request_id for reply in replies} - {None}) == 2
    assert script.record(replies[0]._request_id)["outcome"] == "ok"


@on_one_backend
def test_replies_match_the_openapi_document(server):
    document = server.http.get("/openapi.json").json()

    def check(path, method, response, status="200", media="application/json"):
        declared = document["paths"][path][method]["responses"]
        assert "422" not in declared
        schema = declared[status]["content"][media]["schema"] | {
            "components": document["components"]
        }
        for data in events(response.text) if "stream" in media else [response.json()]:
            jsonschema.validate(data, schema)

    bodies = {
        CHAT: {"model": "chat", "messages": user("Hi"), "max_tokens": 2, "logprobs": True},
        COMPLETIONS: {
            "model": "chat",
            "prompt": "Hi",
            "max_tokens": 2,
            "logprobs": 1,
            "echo": True,
        },
        EMBEDDINGS: {"model": "embed", "input": "Hi"},
        "/tokenize": {"prompt": "Hi"},
        "/detokenize": {"tokens": [5]},
    }
    for path, body in bodies.items():
        schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        jsonschema.validate(body, schema["schema"] | {"components": document["components"]})
        check(path, "post", server.http.post(path, json=body))
        check(path, "post", server.http.post(path, json={"model": 1}), "4XX")
    for path in (CHAT, COMPLETIONS):
        response = server.http.post(path, json=bodies[path] | {"stream": True})
        check(path, "post", response, media="text/event-stream")
    for path in ("/v1/models", "/health", "/tokenizer_info"):
        check(path, "get", server.http.get(path))
    assert "openapi.json" in server.http.get("/docs").text


@on_one_backend
@pytest.mark.heavy
def test_the_gateway_stays_small(server):
    embed(server, [[15339]] * 1000)
    gateway = psutil.Process(server.process.pid)
    assert gateway.memory_info().rss < 200e6
