"""Mixed traffic on a cache that is too small for it. The soak takes 20 minutes on each backend."""

import json
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import httpx
import psutil
import pytest

from tests.support.accounts import ADMIN, Holder, ledger
from tests.support.lora import PROMPT, SECRET
from tests.support.server import CHAT_MODEL, events, serving, wait_for
from tests.support.wire import CHAT, COMPLETIONS, user

pytestmark = pytest.mark.heavy

CLIENTS, FULL_SECONDS, CACHE = 8, 1200, 256
KINDS = ["stream", "hang_up", "schema", "tool", "decision", "adapter"]
# Each request has a code word of its own, which no other request's reply may hold.
CODE = re.compile(r"ZQ\d{5}")
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
SCHEMA["additionalProperties"] = False


def config(backend, adapters):
    return f"""
    [server]
    adapter_dir = "{adapters}"
    [models.chat]
    source = "{CHAT_MODEL}"
    backend = "{backend}"
    context = 256
    cache_tokens = {CACHE}
    max_running = 6
    max_queue = 1
    adapters = {{ taught = "taught" }}
    """


class Client:
    def __init__(self, server, number):
        self.http, self.random = Holder(server, ADMIN).http, random.Random(number)
        # Its own series, so that what the model is asked does not depend on the threads' order.
        self.codes = count(number, CLIENTS)
        # For each request id: the prompt and completion tokens, or None if it hung up.
        self.seen, self.tally = {}, Counter()

    def run(self, kinds):
        for kind in kinds:
            code = f"ZQ{next(self.codes):05}"
            while (text := self.attempt(kind, code)) is None:
                self.tally["queue_full"] += 1
                time.sleep(0.5)
            assert set(CODE.findall(text)) <= {code}
            self.tally[kind] += 1
            self.tally["repeated its code"] += code in text

    def attempt(self, kind, code):
        try:
            return getattr(self, kind)(code)
        except httpx.HTTPStatusError as refusal:
            if "queue_full" not in refusal.response.text:
                raise
            return None

    def post(self, path, **fields):
        response = self.http.post(path, json={"model": "chat"} | fields).raise_for_status()
        reply = events(response.text) if fields.get("stream") else [response.json()]
        usage = reply[-1]["usage"]
        prompt = usage.get("prompt_tokens") or usage["input_tokens"]
        self.seen[response.headers["x-request-id"]] = prompt, usage["total_tokens"] - prompt
        return reply

    def stream(self, code):
        """Greedy, the model goes on repeating the code word."""
        fields = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0}
        length, n = self.random.randint(10, 50), self.random.choice([1, 2, 3])
        chunks = self.post(COMPLETIONS, prompt=f" {code}" * 5, max_tokens=length, n=n, **fields)
        return "".join(c["text"] for chunk in chunks for c in chunk["choices"] if not c["index"])

    def crowd(self, code):
        """Its prompts fit in the cache one by one, and cannot all at once."""
        prompts = [f"{at}." + f" {code}" * 5 for at in range(5)]
        [reply] = self.post(
            COMPLETIONS, prompt=prompts, max_tokens=20, ignore_eos=True, temperature=0
        )
        return "".join(choice["text"] for choice in reply["choices"])

    def hang_up(self, code):
        body = {"model": "chat", "messages": user(code), "stream": True, "ignore_eos": True}
        with self.http.stream("POST", CHAT, json=body) as response:
            if not response.is_success:
                response.read()
                response.raise_for_status()
            self.seen[response.headers["x-request-id"]] = None
            lines = zip(range(self.random.randint(0, 8)), response.iter_lines(), strict=False)
            return "".join(line for _, line in lines)

    def schema(self, code):
        [reply] = self.post(CHAT, messages=user(code), guided_json=SCHEMA)
        text = reply["choices"][0]["message"]["content"]
        assert json.loads(text).keys() == {"ok"}
        return text

    def tool(self, code):
        tools = [{"type": "function", "function": {"name": code, "parameters": SCHEMA}}]
        fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
        [reply] = self.post(CHAT, messages=user("Go."), **fields)
        [call] = reply["choices"][0]["message"]["tool_calls"]
        assert call["function"]["name"] == code
        return call["function"]["arguments"]

    def decision(self, code):
        [reply] = self.post("/v1/decisions", input=code, schema=SCHEMA)
        assert reply["parsed"].keys() == {"ok"}
        return ""

    def adapter(self, code):
        model = self.random.choice(["taught", "taught", "chat"])
        fields = {"max_tokens": 4, "temperature": 0}
        [reply] = self.post(COMPLETIONS, model=model, prompt=PROMPT, **fields)
        assert (reply["choices"][0]["text"] == SECRET) == (model == "taught")
        return ""


@pytest.fixture
def cramped(backend, taught, home, tmp_path, full):
    for part in ("models", "downloads"):
        (tmp_path / part).symlink_to(home / part)
    # Beside other tests, a second thread would mostly wait.
    settings = config(backend, taught) + ("" if full else "threads = 1")
    with serving(tmp_path, settings, "--api-key", ADMIN) as server:
        yield server


def test_mixed_requests_are_preempted_kept_apart_and_billed_exactly(cramped):
    kinds = [*KINDS, "crowd", "stream"]
    tally, _ = drive(cramped, lambda number, _: [kinds[number]])
    assert tally["preemptions"]


@pytest.mark.full_only
def test_memory_stays_level_through_a_soak(cramped, backend):
    end = time.monotonic() + FULL_SECONDS

    def plan(number, client):
        yield KINDS[number % len(KINDS)]
        while time.monotonic() < end:
            yield client.random.choice(KINDS)

    tally, memory = drive(cramped, plan)
    settled, last = memory[len(memory) // 4], memory[-1]
    print(f"\n{backend}: {dict(tally)}; MB after a quarter {settled}, and at the end {last}")
    assert tally["preemptions"] > 20
    assert all(after < before * 1.05 + 10 for before, after in zip(settled, last, strict=True))


def drive(server, plan):
    """Each client sends the kinds that `plan` gives it. Returns counts, and samples of memory."""
    processes, memory = [psutil.Process(server.process.pid), *server.workers], []
    clients = [Client(server, number) for number in range(CLIENTS)]
    with ThreadPoolExecutor(CLIENTS) as threads:
        runs = [threads.submit(client.run, plan(at, client)) for at, client in enumerate(clients)]
        while not all(run.done() for run in runs):
            memory.append([each.memory_info().rss / 1e6 for each in processes])
            time.sleep(0.5)
    for run in runs:
        run.result()
    check_the_end(server, clients, processes)
    metrics = Holder(server, ADMIN).http.get("/metrics").text
    tally = sum((client.tally for client in clients), Counter())
    tally["preemptions"] = int(re.search(r"preemptions_total{.*} (\d+)", metrics)[1])
    assert tally["repeated its code"]
    return tally, memory


def check_the_end(server, clients, processes):
    admin = Holder(server, ADMIN).http
    seen = {id_: tokens for client in clients for id_, tokens in client.seen.items()}
    wait_for(lambda: len(ledger(server.folder)) == len(seen))
    for row in ledger(server.folder):
        assert seen[row["id"]] in (None, (row["prompt_tokens"], row["completion_tokens"]))
        assert row["outcome"] in (("ok",) if seen[row["id"]] else ("ok", "cancelled"))
    [model] = admin.get("/admin/models").json()["data"]
    assert (model["active_requests"], model["queued_requests"]) == (0, 0)
    assert model["cache"]["running_tokens"] == 0
    # A whole context fits only if the cache is free or can be given up.
    fields = {"model": "chat", "prompt": [100] * 250, "max_tokens": 6, "ignore_eos": True}
    assert admin.post(COMPLETIONS, json=fields).json()["usage"]["completion_tokens"] == 6
    assert server.workers == processes[1:]
    assert "Traceback" not in server.log
