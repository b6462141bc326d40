"""What real clients send is taken, and read as they meant it."""

import gzip
import json
import shutil
import socket
import subprocess
import time
import zlib
from pathlib import Path

import httpx
import pytest
import zstandard

from gateway.chat.json_text import MAX_CONTAINERS, MAX_STRINGS, read_json
from tests.support import scripted
from tests.support.scripted import say
from tests.support.server import serving
from tests.support.wire import CHAT, chat, complete, error, user

BODY = json.dumps({"model": "chat", "messages": user(say("ok"))}).encode()
OFFER = (
    f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade, HTTP2-Settings\r\n"
    "Upgrade: h2c\r\nHTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA\r\n"
).encode()
COMPRESSORS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstandard.compress}


def content(reply):
    return json.loads(reply)["choices"][0]["message"]["content"]


def output_of(program, *arguments):
    if not shutil.which(program):
        pytest.skip(f"needs the program {program}")
    return subprocess.check_output([program, *arguments], text=True, timeout=120)


def prompt_of(server, messages):
    # The json module escapes a lone surrogate, which httpx's encoder would refuse.
    tokens = server.http.post("/tokenize", content=json.dumps({"messages": messages})).json()
    return server.http.post("/detokenize", json={"tokens": tokens["tokens"]}).json()["prompt"]


@pytest.mark.heavy
def test_javas_own_client_is_answered(script):
    if not shutil.which("javac"):
        pytest.skip("needs the program javac")
    source = Path(__file__).with_name("PostJson.java")
    replies = output_of("java", source, script.origin + CHAT, BODY).splitlines()
    assert list(map(content, replies)) == ["ok", "ok"]


def test_curls_offer_of_http2_is_ignored(script):
    assert content(output_of("curl", "-s", "--http2", "-d", BODY, script.origin + CHAT)) == "ok"


@pytest.mark.parametrize("piece", [10**6, 97])
def test_an_offer_to_upgrade_loses_no_body_however_it_arrives(script, piece):
    sized = OFFER + b"Content-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
    chunked = OFFER + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)
    data = sized + chunked + b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(script.origin).port), 60) as connection:
        for start in range(0, len(data), piece):
            connection.sendall(data[start : start + piece])
            time.sleep(0.01)
        answers = connection.makefile("rb").read()
    assert (answers.count(b"HTTP/1.1 200"), answers.count(b'"content":"ok"')) == (3, 2)


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_a_compressed_body_is_read_within_the_size_limit(script, encoding):
    def post(data, path=CHAT):
        return script.http.post(path, content=data, headers={"Content-Encoding": encoding.upper()})

    compress = COMPRESSORS[encoding]
    assert content(post(compress(BODY)).text) == "ok"
    assert content(post(compress(BODY.ljust(32 * 2**20))).text) == "ok"
    assert "max_body_mb" in error(post(compress(BODY.ljust(33 * 2**20))), 413)["message"]
    assert encoding in error(post(BODY), 400)["message"]
    assert error(post(compress(BODY)[:-20]), 400)["code"] == "invalid_json"
    assert error(post(compress(b"{}"), "/v1/batches"), 400)["code"] == "missing_required_parameter"


def test_an_encoding_that_is_not_read_is_named(script):
    refusal = error(script.http.post(CHAT, content=BODY, headers={"Content-Encoding": "br"}), 415)
    assert (refusal["code"], "'br'" in refusal["message"]) == ("unsupported_encoding", True)
    for name in ("identity", "UTF-8"):
        assert script.http.post(CHAT, content=BODY, headers={"Content-Encoding": name}).is_success


def test_gzip_may_come_in_several_members(script):
    body, headers = gzip.compress(BODY[:9]) + gzip.compress(BODY[9:]), {"Content-Encoding": "gzip"}
    assert content(script.http.post(CHAT, content=body, headers=headers).text) == "ok"


def test_minus_one_means_no_token_limit(script):
    prompt = say("all of it")
    for field in ("max_tokens", "max_completion_tokens"):
        assert chat(script, prompt, **{field: -1}).choices[0].message.content == "all of it"
    reply = script.client.responses.create(model="chat", input=prompt, max_output_tokens=-1)
    assert reply.output_text == "all of it"


def test_minus_one_means_no_seed(script):
    def texts(seed):
        fields = {"seed": seed, "temperature": 2, "top_k": 0, "max_tokens": 20, "ignore_eos": True}
        return {complete(script, "Hi", **fields).choices[0].text for _ in range(2)}

    assert (len(texts(-1)), len(texts(-2))) == (2, 1)


def test_store_and_verbosity_are_accepted(script):
    assert chat(script, say("ok"), store=True, verbosity="low").choices[0].message.content == "ok"
    reply = script.client.responses.create(model="chat", input=say("ok"), text={"verbosity": "low"})
    assert reply.output_text == "ok"


def test_half_an_emoji_becomes_a_replacement_character(script):
    function = {"name": "f", "arguments": json.dumps({"text": "b\udc00"})}
    messages = [
        *user("a😀"),
        {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]},
        {"role": "tool", "tool_call_id": "1", "content": "c\ud83d \\ud83d"},
    ]
    prompt = prompt_of(script, messages)
    for text in ("a😀", '{"text": "b\ufffd"}', "c\ufffd \\ud83d"):
        assert text in prompt


def test_reasoning_in_the_history_is_read_under_either_name(tmp_path):
    template = "{% for m in messages %}[{{ m.reasoning_content }}]{{ m.content }}{% endfor %}"
    with serving(tmp_path, scripted.config(model=f"chat_template = '{template}'")) as server:
        for name in ("reasoning", "reasoning_content"):
            turn = {"role": "assistant", "content": "Yes", name: "Hm"}
            assert "[Hm]Yes" in prompt_of(server, [*user("Hi"), turn, *user("Sure?")])


def test_brackets_and_quotes_inside_strings_do_not_count_as_values():
    texts = ["[{" * MAX_CONTAINERS, '\\"' * 3 * MAX_STRINGS, "\\"]
    assert read_json(json.dumps(texts).encode()) == texts
