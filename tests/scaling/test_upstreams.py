"""Against a second Hearthgate, and against a mock that fails in each way."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest

from gateway.chat.formats.generic import GENERIC
from tests.support.accounts import ADMIN, Holder, ledger, new_key
from tests.support.batches import finished, line, said, submit
from tests.support.patches import FORMAT, GRAMMAR, PATCH
from tests.support.scripted import say
from tests.support.server import events, on_one_backend, run, serving, wait_for
from tests.support.wire import CHAT, chat_stream, error, joined, user

SECRET = "upstream-secret"
HELLO = {"index": 0, "delta": {"content": "Hello there"}, "finish_reason": None}
END = {"index": 0, "delta": {}, "finish_reason": "stop"}


def sse(*choices, ending="data: [DONE]\r\n\r\n"):
    return (
        ": hi\r\n\r\n"
        + "".join(f"data:{json.dumps({'choices': [c]})}\r\n\r\n" for c in choices)
        + ending
    )


# For each prompt: the mock's status and body, and anything that it then repeats for ever.
WAYS = {
    "bare": (200, json.dumps({"choices": [{"message": {"content": "Hello there"}}]})),
    "bare stream": (200, sse(HELLO, END)),
    "cut": (200, sse(HELLO, ending="")),
    "error event": (200, sse(HELLO, ending='data: {"error": {"message": "it melted"}}\n\n')),
    "error first": (200, 'data: {"error": "it melted"}\n\n'),
    "garbage": (200, "<html>"),
    "redirect": (307, ""),
    "key": (401, json.dumps({"error": {"message": f"{SECRET} is wrong"}})),
    "busy": (429, json.dumps({"error": {"message": "slow down", "code": "rate_limit_exceeded"}})),
    "invalid": (400, json.dumps({"object": "error", "message": f"bad, {SECRET}", "code": 400})),
    "broken": (500, "Internal Server Error"),
}


class Mock(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        way = body["messages"][0]["content"] if "messages" in body else body["user"]
        # Chosen first, so that a test which has seen a request can change the next one's reply.
        reply = WAYS.get(way)
        self.server.seen.append((dict(self.headers), body))
        if reply is None:
            if way == "silent":
                # Until the gateway hangs up.
                with suppress(ConnectionError):
                    self.rfile.read(1)
            return
        status, text, *repeated = reply
        self.send_response(status)
        for name, value in (("Retry-After", "7"), ("Set-Cookie", "a=b"), ("Location", "/again")):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())
        with suppress(ConnectionError):
            while repeated:
                self.wfile.write(repeated[0].encode())
                time.sleep(0.01)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def mock():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        server.seen = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def upstream(name, url, more=""):
    fields = f'backend = "openai"\nsource = "script"\nbase_url = "{url}"\n{more}'
    return f"[models.{name}]\n{fields}\n"


@pytest.fixture(scope="module")
def front(tmp_path_factory, team, mock):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        mocked = f"http://127.0.0.1:{mock.server_port}/v1"
        config = [
            upstream("chat", team.base_url, 'api_key_env = "TEAM_KEY"'),
            upstream("mock", mocked, 'api_key_env = "MOCK_KEY"'),
            # A busy machine can trip a short timeout, so only tests that need one use these.
            upstream("hasty", mocked, "upstream_timeout = 0.3"),
            upstream("brisk", mocked, "upstream_timeout = 2"),
            upstream("twin", mocked, 'fallbacks = ["mock"]'),
            upstream("gone", f"http://127.0.0.1:{closed.getsockname()[1]}/v1"),
            upstream("safe", mocked, 'fallbacks = ["gone", "local"]'),
            '[models.local]\nsource = "a/b"\nbackend = "scripted"\nfallbacks = ["mock"]',
        ]
        folder, variables = (
            tmp_path_factory.mktemp("front"),
            {"TEAM_KEY": ADMIN, "MOCK_KEY": SECRET},
        )
        with serving(folder, "".join(config), "--api-key", ADMIN, **variables) as server:
            yield server
            assert "Traceback" not in server.log
            assert SECRET not in server.log


@pytest.fixture
def holder(front):
    return new_key(front)


def ask(holder, model, way, **fields):
    return holder.http.post(
        CHAT, json={"model": model, "messages": user(way), "max_tokens": 3} | fields
    )


def rows(front, holder):
    return ledger(front.folder, key_id=holder.id)


def test_replies_pass_through_and_are_billed_as_the_upstream_counts(front, holder):
    plain = holder.ask("one two", user="ada").json()
    assert (plain["model"], plain["choices"][0]["message"]["content"]) == ("chat", "one two")
    for options in ({}, {"stream_options": {"include_usage": True}}):
        chunks = chat_stream(holder, say("one two"), n=2, **options)
        assert (joined(chunks), joined(chunks, 1)) == ("one two", "one two")
        assert [bool(chunk.usage) for chunk in chunks if chunk.usage or not chunk.choices] == [
            True
        ] * len(options)
    billed = [
        (r["prompt_tokens"], r["completion_tokens"], r["end_user"], r["estimated"])
        for r in rows(front, holder)
    ]
    prompt = plain["usage"]["prompt_tokens"]
    assert billed == [(prompt, 3, "ada", 0), (prompt, 6, "", 0), (prompt, 6, "", 0)]
    assert error(holder.ask("x" * 5000), 400)["code"] == "context_length_exceeded"
    assert (
        "not passed on"
        in error(holder.http.post("/tokenize", json={"model": "chat", "prompt": "a"}), 400)[
            "message"
        ]
    )


@on_one_backend
def test_embeddings_reach_it(server, tmp_path):
    config = upstream("embed", server.base_url).replace('"script"', '"embed"')
    with serving(tmp_path, config) as front:
        vectors = [
            each.client.embeddings.create(model="embed", input="Hi") for each in (front, server)
        ]
    assert vectors[0] == vectors[1]
    assert [(row["task"], row["prompt_tokens"]) for row in ledger(tmp_path)] == [("embed", 3)]


def test_responses_and_batches_work_over_it(holder):
    tools = [{"type": "function", "name": "now"}]
    made = holder.client.responses.create(
        model="chat", input=say(GENERIC.spell([("now", {})])), tools=tools
    )
    assert ([item.name for item in made.output], made.usage.output_tokens > 0) == (["now"], True)
    assert holder.client.responses.retrieve(made.id).output == made.output
    assert said(finished(holder.client, submit(holder.client, [line("a")]))[1]) == [("a", "a")]


def test_a_stream_comes_as_it_is_written_and_a_hang_up_stops_the_upstream(front, team, holder):
    before = len(ledger(team.folder, outcome="cancelled"))
    with holder.stream("x" * 900, delay=0.1) as stream:
        while not next(stream).choices[0].delta.content:
            pass
    [theirs] = wait_for(lambda: ledger(team.folder, outcome="cancelled")[before:])
    [ours] = wait_for(lambda: rows(front, holder))
    assert theirs["completion_tokens"] < 100
    assert (ours["outcome"], ours["estimated"], ours["completion_tokens"] > 0) == (
        "cancelled",
        1,
        True,
    )


def test_missing_usage_is_estimated_and_marked_and_only_our_key_goes_along(front, holder, mock):
    usage = ask(holder, "mock", "bare").json()["usage"]
    assert usage == {
        "prompt_tokens": 2,
        "completion_tokens": 2,
        "total_tokens": 4,
        "estimated": True,
    }
    streamed = ask(
        holder, "mock", "bare stream", stream=True, stream_options={"include_usage": True}
    )
    assert events(streamed.text)[-1]["usage"]["estimated"]
    assert [(row["completion_tokens"], row["estimated"]) for row in rows(front, holder)] == [
        (2, 1)
    ] * 2
    headers, body = mock.seen[-1]
    assert (headers["Authorization"], body["model"]) == (f"Bearer {SECRET}", "script")
    assert "Cookie" not in headers
    assert holder.secret not in str(mock.seen)


@pytest.mark.parametrize(
    ("way", "status", "cause"),
    [
        ("invalid", 400, "bad, [key]"),
        ("busy", 429, "slow down"),
        ("broken", 500, "status 500"),
        ("key", 502, "this gateway's key"),
        ("redirect", 502, "status 307"),
        ("garbage", 502, "not a JSON object"),
        ("hang up", 502, "broke off"),
        ("silent", 504, "in time"),
    ],
)
def test_errors_keep_their_meaning(holder, way, status, cause):
    response = ask(holder, "hasty" if way == "silent" else "mock", way)
    assert cause in error(response, status)["message"]
    assert way != "busy" or response.headers["retry-after"] == "7"


@pytest.mark.parametrize(
    ("way", "cause"), [("cut", "before the reply was whole"), ("error event", "melted")]
)
def test_a_stream_that_breaks_ends_in_an_error_and_has_no_fallback(front, holder, way, cause):
    with pytest.raises(openai.APIError, match=cause):
        list(holder.client.chat.completions.create(model="safe", messages=user(way), stream=True))
    assert [(row["model"], row["outcome"]) for row in rows(front, holder)] == [("safe", "failed")]


def test_fallbacks_are_tried_before_the_first_byte_and_count_as_one_request(front):
    holder = new_key(front, rpm=5)
    for way in ("busy", "broken", "key"):
        assert ask(holder, "safe", way).json()["model"] == "local"
    assert events(ask(holder, "safe", "error first", stream=True).text)[0]["model"] == "local"
    assert error(ask(holder, "safe", "invalid"), 400)
    assert error(ask(holder, "safe", "bare"), 429)["code"] == "rate_limit_exceeded"
    assert [row["model"] for row in rows(front, holder)] == ["local"] * 4
    limited = new_key(front, models=["safe", "gone"])
    assert "cannot be reached" in error(ask(limited, "safe", "broken"), 502)["message"]


def test_a_fallback_does_not_count_the_prompt_again_and_is_not_for_token_ids(front, monkeypatch):
    monkeypatch.setitem(WAYS, prompt := "word " * 60, WAYS["broken"])
    assert ask(new_key(front, tpm=100), "safe", prompt).json()["model"] == "local"
    error(ask(new_key(front), "safe", prompt, logit_bias={"5": 1}), 500)


def test_a_local_model_that_fails_falls_back_to_an_upstream(front, mock):
    messages = [*user("bare"), *user(say("☹"))]
    assert ask(Holder(front, ADMIN), "local", "", messages=messages).json()["model"] == "mock"


def test_a_batch_waits_for_an_upstream_that_is_busy(holder, mock, monkeypatch):
    monkeypatch.setitem(WAYS, "later", WAYS["busy"])
    before = len(mock.seen)
    batch = submit(holder.client, [line("a", model="mock", messages=user("later"))])
    wait_for(lambda: len(mock.seen) > before)
    monkeypatch.setitem(WAYS, "later", WAYS["bare"])
    assert said(finished(holder.client, batch)[1]) == [("a", "Hello there")]
    assert len(mock.seen) >= before + 2


def test_a_call_whose_name_is_repeated_is_one_call(holder, monkeypatch):
    calls = [{"index": 0, "function": {"name": "f", "arguments": part}} for part in "{}"]
    deltas = [HELLO | {"delta": {"tool_calls": [call]}} for call in calls]
    monkeypatch.setitem(WAYS, "repeats", (200, sse(*deltas, END)))
    made = holder.client.responses.create(model="mock", input="repeats")
    assert ([(item.name, item.arguments) for item in made.output], made.usage.estimated) == (
        [("f", "{}")],
        True,
    )


def test_a_custom_tool_goes_as_a_function_and_its_input_is_checked(holder, mock, monkeypatch):
    def call(text):
        function = {"name": "edit", "arguments": json.dumps({"input": text})}
        delta = {"tool_calls": [{"index": 0, "function": function}]}
        monkeypatch.setitem(WAYS, "edit", (200, sse(HELLO | {"delta": delta}, END)))
        tool = {"type": "custom", "name": "edit", "format": {"type": "grammar", **FORMAT}}
        return holder.client.responses.create(model="mock", input="edit", tools=[tool])

    assert [(item.type, item.input) for item in call(PATCH).output] == [("custom_tool_call", PATCH)]
    [offered] = mock.seen[-1][1]["tools"]
    assert GRAMMAR in offered["function"]["parameters"]["properties"]["input"]["description"]
    with pytest.raises(openai.APIStatusError, match="breaks its grammar"):
        call(PATCH.replace("New", "Old"))


def test_a_budget_cuts_the_reply_that_is_asked_for(front, mock):
    holder = new_key(front, budget=10)
    ask(holder, "mock", "bare", max_tokens=None)
    assert mock.seen[-1][1]["max_tokens"] == 8
    assert holder.usage()["remaining"]["budget"] == 6
    rich = new_key(front, budget=9000)
    ask(rich, "mock", "bare", max_tokens=None)
    ask(rich, "mock", "bare", max_tokens=10**5, max_completion_tokens=1, n_predict=-1)
    limits = [{k: v for k, v in body.items() if isinstance(v, int)} for _, body in mock.seen[-2:]]
    assert limits == [
        {"max_tokens": 4096},
        dict.fromkeys(("max_tokens", "max_completion_tokens", "n_predict"), 1),
    ]


def test_all_that_a_prompt_is_made_of_and_all_samples_count_against_a_budget(front, mock):
    holder, words = new_key(front, budget=100), "word " * 200
    schema = {"properties": {"file": {words: {}}}}
    for fields in (
        {"functions": [{"name": "f", "description": words}]},
        {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}]},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        {"chat_template_kwargs": {"id": words}},
        {"best_of": 128},
        {"n_cmpl": 128},
    ):
        assert error(ask(holder, "mock", "bare", **fields), 429)["code"] == "insufficient_quota"
    text = {"format": {"type": "json_schema", "schema": schema}}
    with pytest.raises(openai.RateLimitError, match="budget of 100"):
        holder.client.responses.create(model="mock", input="bare", text=text)
    ask(holder, "mock", "bare", max_tokens=-1, best_of=7)
    assert (mock.seen[-1][1]["max_tokens"], rows(front, holder)[0]["completion_tokens"]) == (14, 14)
    ask(holder, "mock", "bare", max_tokens=0)
    assert mock.seen[-1][1]["max_tokens"] == 0


def both_paths(holder, model, way):
    """A streamed chat is passed on as it came, and a response is translated."""
    body = {"model": model, "input": way, "max_output_tokens": 3}
    with ThreadPoolExecutor(1) as thread:
        translated = thread.submit(holder.http.post, "/v1/responses", json=body)
        return ask(holder, model, way, stream=True), translated.result()


@pytest.mark.parametrize("text", ["{}", '{"status":"loading model"}', '{"choices": []}'])
def test_a_200_that_is_no_reply_is_not_billed_and_falls_back(front, holder, monkeypatch, text):
    for body in (f"data: {text}\n\ndata: [DONE]\n\n", text):
        monkeypatch.setitem(WAYS, "odd", (200, body))
        for reply in (ask(holder, "mock", "odd"), *both_paths(holder, "mock", "odd")):
            error(reply, 502)
        for reply in (ask(holder, "safe", "odd"), *both_paths(holder, "safe", "odd")):
            assert '"model":"local"' in reply.text
    for path in ("completions", "embeddings", "rerank"):
        error(holder.http.post(f"/v1/{path}", json={"model": "mock", "user": "odd"}), 502)
    assert [row["model"] for row in rows(front, holder)] == ["local"] * 6


def test_a_byte_order_mark_loses_nothing(holder, monkeypatch):
    stream = sse(HELLO, END).removeprefix(": hi\r\n\r\n")
    monkeypatch.setitem(WAYS, "marked", (200, "\ufeff" + stream))
    assert all("Hello there" in each.text for each in both_paths(holder, "mock", "marked"))
    monkeypatch.setitem(WAYS, "marked", (200, "\ufeff" + WAYS["bare"][1]))
    assert "Hello there" in ask(holder, "mock", "marked").text


@pytest.mark.parametrize(
    ("extra", "is_whole"),
    [
        (": ping\n\n", True),
        (sse(*[END] * 999, ending=""), True),
        (sse(*[HELLO] * 999, ending=""), False),
    ],
    ids=["pings", "empty chunks", "text"],
)
def test_a_stream_is_not_read_for_ever_after_its_finish(holder, monkeypatch, extra, is_whole):
    monkeypatch.setitem(WAYS, "endless", (200, sse(HELLO, END, ending=""), extra))
    for reply in both_paths(holder, "brisk", "endless"):
        assert ("went on writing" not in reply.text, '"error":{' not in reply.text) == (
            is_whole,
        ) * 2
        assert not is_whole or "Hello there" in reply.text
        assert len(reply.text) < 10**6


def test_pings_do_not_put_off_the_timeout(holder, monkeypatch):
    pings = ': ping\n\ndata: {"type": "ping"}\n\ndata: {"choices": []}\n\n'
    for start in (sse(HELLO, ending=""), ""):
        monkeypatch.setitem(WAYS, "pings", (200, start, pings))
        assert all("in time" in each.text for each in both_paths(holder, "hasty", "pings"))
    error(ask(holder, "hasty", "pings"), 504)


def test_token_ids_to_embed_go_to_no_fallback(holder, mock):
    for fields, tries in (
        ({"input": ["a"]}, 2),
        ({"input": [5]}, 1),
        ({"input": [[5]]}, 1),
        ({"input": ["a", [5]]}, 1),
        ({"input": [5.0]}, 1),
        ({"input": [5], "prompt": "a"}, 1),
    ):
        before, body = len(mock.seen), {"model": "twin", "user": "broken"} | fields
        error(holder.http.post("/v1/embeddings", json=body), 500)
        assert len(mock.seen) - before == tries, fields


@pytest.mark.parametrize("names", [["reasoning"], ["reasoning", "reasoning_content"]])
def test_reasoning_is_read_under_either_name(front, holder, monkeypatch, names):
    thought = dict.fromkeys(names, "Let me see. ")
    monkeypatch.setitem(WAYS, "thinks", (200, sse(HELLO | {"delta": thought}, HELLO, END)))
    streamed, made = both_paths(holder, "mock", "thinks")
    assert events(streamed.text)[0]["choices"][0]["delta"]["reasoning_content"] == "Let me see. "
    texts = [(item["type"], item["content"][0]["text"]) for item in made.json()["output"]]
    assert texts == [("reasoning", "Let me see. "), ("message", "Hello there")]
    assert [row["completion_tokens"] for row in rows(front, holder)] == [6, 6]
    monkeypatch.setitem(WAYS, "thinks", (200, json.dumps({"choices": [{"message": thought}]})))
    message = ask(holder, "mock", "thinks").json()["choices"][0]["message"]
    assert message["reasoning_content"] == "Let me see. "


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (upstream("a", "http://localhost:1/v1", 'api_key_env = "NOT_SET"'), "holds no key"),
        (upstream("a", "http://localhost:1/v1", 'fallbacks = ["b"]'), "not a model"),
        ('[models.a]\nsource = "x"\nbackend = "openai"', "go together"),
    ],
)
def test_a_wrong_setting_stops_the_start(tmp_path, config, cause):
    (tmp_path / "config.toml").write_text(config)
    assert cause in run("serve", "--port", "0", home=tmp_path).stderr.splitlines()[-1]
