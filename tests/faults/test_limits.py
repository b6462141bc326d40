"""What is over a limit is refused at once, and what is under it costs in proportion."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import scripted
from tests.support.scripted import say
from tests.support.server import EMBEDDING_MODEL, serving
from tests.support.wire import CHAT, COMPLETIONS, EMBEDDINGS, error, user

ROOM_BYTES = 1500 * 10**6
EVERY_SCORE = {"echo": True, "logprobs": 20}
CONFIG = scripted.config(model='aliases = ["chat"]\ncontext = 1000000\ncache_tokens = 1000000')
CONFIG += f'[models.embed]\nsource = "{EMBEDDING_MODEL}"\nbackend = "llama"'


def tool(number):
    return {"type": "function", "function": {"name": f"f{number}"}}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def doubling(levels):
    """Small, and endless if its references are written out."""
    pairs = {f"d{n}": {"oneOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(levels)}
    return {"$ref": "#/$defs/d0", "$defs": pairs | {f"d{levels}": {"type": "null"}}}


# Each is far over its limit, where the body's own limit allows. Then comes what the error names.
OVER = {
    "body": (CHAT, lambda: {"messages": user("x" * 33 * 2**20)}, "max_body_mb"),
    "nesting": (CHAT, lambda: {"guided_json": nested(300)}, "recursion limit"),
    "messages": (CHAT, lambda: {"messages": user("x") * 200_000}, "10000"),
    "parts": (CHAT, lambda: {"messages": user([{"type": "text", "text": ""}] * 190_000)}, "10000"),
    "n": (CHAT, lambda: {"n": 10**9}, "128"),
    "choices": (COMPLETIONS, lambda: {"prompt": ["x"] * 900_000}, "2048"),
    "stops": (CHAT, lambda: {"stop": ["x"] * 900_000}, "256"),
    "a stop": (CHAT, lambda: {"stop": "x" * 10**7}, "1024"),
    "biases": (CHAT, lambda: {"logit_bias": dict.fromkeys(range(200_000), 1)}, "10000"),
    "tools": (CHAT, lambda: {"tools": list(map(tool, range(100_000)))}, "512"),
    "schema size": (CHAT, lambda: {"guided_json": {"enum": list(range(10**6))}}, "1048576"),
    "schema depth": (CHAT, lambda: {"guided_json": nested(150)}, "64"),
    "grammar": (CHAT, lambda: {"grammar": "x" * 10**7}, "131072"),
    "regex": (CHAT, lambda: {"guided_regex": "((a{999}){999}){999}["}, "guided_regex"),
    "guided choices": (CHAT, lambda: {"guided_choice": ["x"] * 900_000}, "10000"),
    "prompt": (COMPLETIONS, lambda: {"prompt": "x" * 16 * 10**6}, "too long"),
    "inputs": (EMBEDDINGS, lambda: {"model": "embed", "input": ["x"] * 900_000}, "2048"),
    "containers": (CHAT, lambda: {"unknown": [[]] * 4 * 10**6}, "250000 objects"),
    "strings": (CHAT, lambda: {"chat_template_kwargs": {"a": [""] * 3_500_000}}, "1000000 strings"),
    "logprobs": (COMPLETIONS, lambda: {"prompt": "x" * 10**5, **EVERY_SCORE}, "2097152"),
}


@pytest.fixture(scope="module")
def capped(tmp_path_factory, home):
    with serving(tmp_path_factory.mktemp("capped"), CONFIG, home=home) as server:
        gateway = psutil.Process(server.process.pid)
        if hasattr(gateway, "rlimit"):
            most = gateway.memory_info().data + ROOM_BYTES
            gateway.rlimit(psutil.RLIMIT_DATA, (most, most))
        yield server


def encoded(fields):
    return json.dumps({"model": "chat", "messages": user("Hi"), "max_tokens": 1} | fields)


@pytest.mark.parametrize("name", OVER)
@pytest.mark.heavy
def test_a_limit_refuses_by_name_under_a_memory_cap(capped, within, name):
    path, fields, named = OVER[name]
    body = encoded(fields())
    with within(1, name):
        response = capped.http.post(path, content=body)
    assert (
        named
        in error(response, 413 if name in ("body", "containers", "strings") else 400)["message"]
    )


def test_references_that_double_at_each_level_are_not_written_out(capped, within):
    with within(1, "doubling references"):
        response = capped.http.post(CHAT, content=encoded({"guided_json": doubling(60)}))
    assert response.status_code in (200, 400)


def history(size):
    turns = [*user("Tell me more, " * 10), {"role": "assistant", "content": "Yes, " * 20}]
    return "/tokenize", {"messages": turns * 5 * size}


def long_reply(size):
    stops = [f"x{'y' * at}" for at in range(1, 200)]
    fields = {"stop": stops, "logprobs": True, "top_logprobs": 20, "max_tokens": None}
    return CHAT, fields | {"messages": user(say("x" * size))}


def embeddings(size):
    return EMBEDDINGS, {"model": "embed", "input": [f"text {n}" for n in range(size)]}


@pytest.mark.parametrize(
    ("request_of", "usual"), [(history, 100), (long_reply, 200), (embeddings, 204)]
)
@pytest.mark.heavy
def test_memory_stays_in_proportion_at_ten_times_the_input(capped, full, request_of, usual):
    """So does the gateway's time, under `--full`. The scripted model's grows with the square."""
    gateway, costs = psutil.Process(capped.process.pid), []
    for size in (usual, usual * 10):
        path, fields = request_of(size)
        seconds, memory = sum(gateway.cpu_times()[:2]), gateway.memory_info().rss
        response = capped.http.post(path, content=encoded(fields))
        assert response.status_code == 200, response.text
        costs.append(sum(gateway.cpu_times()[:2]) - seconds)
        traffic = len(response.request.content) + len(response.content)
        assert gateway.memory_info().rss - memory < 20e6 + 40 * traffic
    if full:
        print(f"\n{request_of.__name__}: {costs[0]:.2f} s, then {costs[1]:.2f} s")
        assert costs[1] < 20 * max(costs[0], 0.02)


@pytest.mark.heavy
def test_health_is_answered_while_a_huge_chat_is_counted(capped, full):
    parts = [{"type": "text", "text": "<|im_end|> "}] * 10
    body, waits = encoded({"messages": user(parts) * 10_000}), []
    with ThreadPoolExecutor(1) as thread:
        counting = thread.submit(capped.http.post, "/tokenize", content=body)
        while not counting.done():
            start = time.monotonic()
            assert capped.http.get("/health").is_success
            waits.append(time.monotonic() - start)
    assert counting.result().json()["count"] > 10**6
    assert len(waits) > 10
    if full:
        print(f"\nthe longest of {len(waits)} waits: {max(waits):.2f} s of {sum(waits):.2f} s")
        assert max(waits) < 0.5
