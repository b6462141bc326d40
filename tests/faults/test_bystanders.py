"""Beside a client whose requests are costly in some way, another key is served nearly as fast.

The model is real. Only `make faults` times the other key, whose mean must be within twice its time
alone. The quick form checks that each client gets its answer, and leaves no work running.
"""

import json
import signal
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import product

import psutil
import pytest

from tests.support.accounts import ADMIN, new_key
from tests.support.server import CHAT_MODEL, serving, wait_for
from tests.support.wire import CHAT, COMPLETIONS, chat, sent, user

pytestmark = pytest.mark.heavy
RESPONSES = "/v1/responses"


@pytest.fixture(scope="module")
def shared(tmp_path_factory, home):
    """Its store is its own, so that its keys lock no other test out."""
    folder = tmp_path_factory.mktemp("shared")
    for part in ("models", "downloads"):
        (folder / part).symlink_to(home / part)
    config = f'[models.chat]\nsource = "{CHAT_MODEL}"\nbackend = "llama"'
    with serving(folder, config, "--api-key", ADMIN) as server:
        yield server
        assert "Traceback" not in server.log
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0


def hanging_up(path, fields, count=1, seconds=1.0):
    def send(holder):
        with ExitStack() as connections:
            for _ in range(count):
                connections.enter_context(sent(holder, path, {"model": "chat"} | fields))
            time.sleep(seconds)

    return send


def posting(path, fields, *statuses):
    body = json.dumps({"model": "chat"} | fields).encode()

    def send(holder):
        response = holder.http.post(path, content=body, timeout=600)
        assert response.status_code in statuses, response.text[:300]
        return response

    return send


def in_chat(*statuses, **fields):
    return posting(CHAT, {"messages": user("Hi"), "max_tokens": 1} | fields, *statuses)


def patterns(count):
    keys = {f"^k{number}_[a-z]+$": {"type": "integer"} for number in range(count)}
    schema = {"type": "object", "patternProperties": keys}
    return hanging_up(CHAT, {"messages": user("Hi"), "guided_json": schema}, 6)


def ambiguous_grammar():
    """It can end only in a "b", and every token that could write one is banned."""

    def send(holder):
        endings = ["".join(run) + "b" for size in range(6) for run in product("ac", repeat=size)]
        spelled = (holder.http.post("/tokenize", json={"prompt": each}) for each in endings)
        banned = {each.json()["tokens"][-1]: -100 for each in spelled}
        fields = {"prompt": "a", "grammar": 'start: s "b"\ns: s s | s s s | "a" | "c"', "seed": 1}
        reply = posting(COMPLETIONS, fields | {"logit_bias": banned}, 400)(holder)
        assert "less ambiguous" in reply.text

    return send


def many_calls(count):
    calls = [{"function": {"name": "f"}}] * 10_000
    return [{"role": "assistant", "tool_calls": calls}] * count


def empty_parts(count):
    message = {"role": "user", "content": [{"type": "input_text", "text": ""}] * 10_000}
    return {"input": [message] * count, "max_output_tokens": 1}


def long_thought():
    thought = {
        "type": "reasoning",
        "content": [{"type": "reasoning_text", "text": "x" * 15_000_000}],
    }
    first = posting(RESPONSES, {"input": [thought, *user("Hi")], "max_output_tokens": 1}, 200)

    def send(holder):
        reply = first(holder)
        for _ in range(8):
            fields = {"input": "And?", "previous_response_id": reply.json()["id"]}
            reply = posting(RESPONSES, fields | {"max_output_tokens": 1}, 200)(holder)

    return send


def bad_batch():
    def send(holder):
        file = holder.client.files.create(file=("a.jsonl", b"x\n" * 30_000), purpose="batch")
        fields = {"input_file_id": file.id, "endpoint": CHAT, "completion_window": "24h"}
        holder.http.post("/v1/batches", json=fields)
        time.sleep(1)

    return send


SCORED = {"n": 20, "max_tokens": 500, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
CLIENTS = {
    "3,000 patterns": partial(patterns, 3000),
    "300 patterns": partial(patterns, 300),
    "ambiguous grammar": ambiguous_grammar,
    "long prompts": lambda: hanging_up(COMPLETIONS, {"prompt": ["word " * 52_000] * 10}, 4),
    "500,000 calls": lambda: in_chat(413, messages=many_calls(50)),
    "120,000 calls": lambda: in_chat(400, messages=many_calls(12)),
    "3,500,000 strings": lambda: in_chat(413, chat_template_kwargs={"a": [""] * 3_500_000}),
    "990,000 strings": lambda: in_chat(200, chat_template_kwargs={"a": [""] * 990_000}),
    "4,000,000 lists": lambda: in_chat(413, unknown=[[]] * 4_000_000),
    "240,000 lists": lambda: in_chat(200, unknown=[[]] * 240_000),
    "logprobs": lambda: in_chat(200, **SCORED),
    "450,000 stored parts": lambda: posting(RESPONSES, empty_parts(45), 413),
    "240,000 stored parts": lambda: posting(RESPONSES, empty_parts(24), 200),
    "long stored thought": long_thought,
    "bad batch": bad_batch,
}


def seconds_for_a_call(holder):
    """It needs each of the shared stages: a template, the tokenizer, a new grammar and steps."""
    tool = {"type": "function", "function": {"name": f"wave{time.time_ns() % 10**6:06}"}}
    began = time.monotonic()
    reply = chat(holder, "Count to 100.", tools=[tool], max_tokens=30, ignore_eos=True)
    assert reply.usage.completion_tokens
    return time.monotonic() - began


def comes_to_rest(server):
    processes = [psutil.Process(server.process.pid), *server.workers]
    before = sum(sum(each.cpu_times()[:2]) for each in processes)
    time.sleep(0.3)
    return sum(sum(each.cpu_times()[:2]) for each in processes) - before < 0.05


@pytest.mark.parametrize("name", CLIENTS)
def test_another_key_is_served(shared, full, name, monkeypatch):
    if not full:
        monkeypatch.setitem(SCORED, "max_tokens", 20)
    send, holder, other = CLIENTS[name](), new_key(shared), new_key(shared)
    alone = [seconds_for_a_call(other) for _ in range(5 if full else 0)]
    is_enough, beside = threading.Event(), []

    def keep_sending():
        send(holder)
        while not is_enough.is_set():
            send(holder)

    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(keep_sending)
        try:
            while len(beside) < (6 if full else 1):
                beside.append(seconds_for_a_call(other))
        finally:
            is_enough.set()
        while full and not sending.done():
            beside.append(seconds_for_a_call(other))
        sending.result()
    wait_for(lambda: comes_to_rest(shared))
    if full:
        usual = statistics.median(alone)
        mean, worst = statistics.mean(beside) / usual, max(beside) / usual
        print(f"\n{name}: {mean:.2f} times {usual:.2f} s on average, and {worst:.2f} at worst")
        assert mean < 2
