"""A reply says where its time went, and why its prompt was not in the cache."""

import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.accounts import ADMIN, Holder, new_key
from tests.support.metrics import scrape
from tests.support.server import wait_for
from tests.support.wire import CHAT, chat, complete, user

RULES = "Follow the rules of the house. " * 4
PARTS = ("load_ms", "prepare_ms", "queue_ms", "prompt_ms", "generation_ms")


def with_rules(rules=RULES, question="What is the weather like?"):
    return [{"role": "system", "content": rules}, *user(question)]


def cache(holder, messages, **fields):
    return chat(holder, messages, max_tokens=1, **fields).timings["cache"]


def tools(*descriptions):
    return [
        {"type": "function", "function": {"name": f"tool_{at}", "description": each}}
        for at, each in enumerate(descriptions)
    ]


def test_a_first_prompt_is_new_a_repeat_misses_nothing_and_a_next_turn_is_new(team):
    holder, first = new_key(team), with_rules()
    assert cache(holder, first) == {"source": None, "miss": "new"}
    assert cache(holder, first) == {"source": "live", "miss": None}
    later = [*first, {"role": "assistant", "content": "Fine."}, *user("And tomorrow?")]
    assert cache(holder, later) == {"source": "live", "miss": "new"}


def test_a_changed_message_is_named_with_its_token_and_character(team):
    holder = new_key(team)
    cache(holder, with_rules(f"It is 10:41. {RULES}"))
    reply = chat(holder, with_rules(f"It is 10:57. {RULES}"), max_tokens=1)
    token = reply.usage.prompt_tokens_details.cached_tokens
    place = {"token": token, "message": 0, "role": "system", "character": len("It is 10:")}
    assert reply.timings["cache"] == {"source": "live", "miss": "parted", "parted_at": place}
    # The nearer of the two earlier prompts is the older one.
    place = cache(holder, with_rules(f"It is 10:41. {RULES}", "What time is it?"))["parted_at"]
    assert (place["message"], place["role"], place["character"]) == (1, "user", len("What "))


def test_a_changed_tool_is_named(team):
    holder = new_key(team)
    cache(holder, with_rules(), tools=tools("Reads.", "Writes.", "Lists."))
    report = cache(holder, with_rules(), tools=tools("Reads.", "Writes a file.", "Lists."))
    assert (report["miss"], report["parted_at"].keys()) == ("parted", {"token", "tool"})
    assert report["parted_at"]["tool"] == 1


def test_a_raw_prompt_parts_at_a_token(team):
    holder = new_key(team)
    complete(holder, f"abc{RULES}", max_tokens=1)
    assert complete(holder, f"abd{RULES}", max_tokens=1).timings["cache"]["parted_at"] == {
        "token": 2
    }


def test_another_keys_prompts_are_never_compared(team):
    cache(new_key(team), with_rules(f"A secret. {RULES}"))
    assert cache(new_key(team), with_rules(f"A second. {RULES}")) == {"source": None, "miss": "new"}


def test_the_log_and_the_metrics_give_the_reason(team, admin):
    holder, before = new_key(team), scrape(admin)
    cache(holder, with_rules())
    body = {"model": "chat", "messages": with_rules(question="Why?"), "max_tokens": 1}
    line = team.record(holder.http.post(CHAT, json=body).headers["x-request-id"])
    assert (line["cache_source"], line["cache_miss"]) == ("live", "parted")
    assert line["parted_at"] == f"token:{line['cached']},message:1,role:user,character:2"
    after = scrape(admin)
    for name, label in (("cache_misses_total", "parted"), ("cache_hits_total", "live")):
        assert after[name, "script", label] == before.get((name, "script", label), 0) + 1


def test_an_unload_shows_as_an_eviction_and_as_a_wait_for_the_load(start, tmp_path):
    with start() as server, ThreadPoolExecutor() as pool:
        admin = Holder(server, ADMIN)
        cache(admin, with_rules())
        assert admin.http.post("/admin/models/script/unload").status_code == 200
        (tmp_path / "hold-loading").touch()
        reply = pool.submit(chat, admin, with_rules(), max_tokens=2)
        wait_for(lambda: admin.http.get("/admin/models/script").json()["state"] == "loading")
        time.sleep(0.3)
        (tmp_path / "hold-loading").unlink()
        timings = reply.result().timings
    assert timings["cache"] == {"source": None, "miss": "evicted"}
    assert timings["load_ms"] >= 300
    assert sum(timings[part] for part in PARTS) <= timings["total_ms"] + 0.1


def test_responses_have_the_same_timings(script):
    reply = script.client.responses.create(model="chat", input="Hi", max_output_tokens=16)
    assert reply.timings.keys() >= {*PARTS, "total_ms", "cache"}
