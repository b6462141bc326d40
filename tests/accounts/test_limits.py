import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from types import SimpleNamespace

import openai
import pytest

from gateway.accounts import ledger as books
from gateway.accounts import rates
from gateway.models.queue import Queue
from gateway.store.database import Store
from tests.support.accounts import ADMIN, Holder, entry, ledger, new_key
from tests.support.server import wait_for
from tests.support.wire import CHAT, error, user


def test_requests_per_minute(team):
    holder = new_key(team, rpm=3)
    responses = [holder.ask(stream=bool(number % 2)) for number in range(5)]
    assert [each.status_code for each in responses] == [200, 200, 200, 429, 429]
    assert [each.headers["x-ratelimit-remaining-requests"] for each in responses] == list("21000")
    refusal = responses[-1]
    assert (
        error(refusal, 429).items() >= {"type": "requests", "code": "rate_limit_exceeded"}.items()
    )
    assert 0 < int(refusal.headers["retry-after"]) <= 60
    assert refusal.headers["x-ratelimit-limit-requests"] == "3"
    assert re.fullmatch(r"[0-9.]+s", refusal.headers["x-ratelimit-reset-requests"])
    assert len(ledger(team.folder, key_id=holder.id)) == 3
    assert new_key(team, rpm=3).ask().is_success


def test_tokens_per_minute_count_the_prompt_and_the_reply(team):
    holder = new_key(team, tpm=400)
    first = holder.ask("x" * 100)
    left = 400 - first.json()["usage"]["total_tokens"]
    assert int(first.headers["x-ratelimit-remaining-tokens"]) == left
    assert holder.usage()["remaining"]["tpm"] == left
    waits, never_fits = holder.ask("x" * 100), holder.ask("x" * 400)
    assert (error(waits, 429)["type"], "retry-after" in waits.headers) == ("tokens", True)
    assert "Shorten" in error(never_fits, 429)["message"]
    assert never_fits.headers["x-should-retry"] == "false"
    assert holder.ask().is_success


def test_a_window_forgets_each_use_after_a_minute(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(rates, "time", clock)
    window = rates.Window()
    for clock.now, amount in ((0, 5), (10, 3), (30, 2)):
        window.add(amount)
    assert [window.seconds_until(level) for level in (10, 9, 5, 4, 0)] == [0, 30, 30, 40, 60]
    assert [window.used for clock.now in (59, 60, 89, 90)] == [10, 5, 2, 0]


def test_concurrent_requests(team):
    holder = new_key(team, concurrency=2)
    with holder.stream(), holder.stream():
        refusal = holder.ask()
        assert "2 requests at once" in error(refusal, 429)["message"]
        assert refusal.headers["retry-after"] == "1"
    wait_for(lambda: holder.usage()["remaining"]["concurrency"] == 2)


def test_a_place_is_free_by_the_time_its_reply_has_arrived(team):
    holder = new_key(team, concurrency=1)
    for _ in range(10):
        assert holder.ask(logit_bias={"9999": 1}).status_code == 400
        assert holder.ask("☹").status_code == 500
        assert holder.ask(stream=True).is_success
        assert holder.ask().is_success


@pytest.mark.parametrize("fields", [{}, {"max_tokens": 30}, {"n": 3, "stream": True}])
def test_concurrent_requests_on_two_models_never_overrun_a_budget(team, fields):
    holder = new_key(team, budget=2000)

    def ask(number):
        return holder.ask("x" * 50, model=["chat", "other"][number % 2], **fields)

    with ThreadPoolExecutor(32) as threads:
        responses = list(threads.map(ask, range(32)))
    rows = ledger(team.folder, key_id=holder.id)
    used = sum(row["prompt_tokens"] + row["completion_tokens"] for row in rows)
    # None was refused while there was still room for it.
    assert 2000 - rows[0]["prompt_tokens"] - 3 < used <= 2000
    refusals = [each for each in responses if not each.is_success]
    assert len(rows) + len(refusals) == 32
    assert {error(each, 429)["code"] for each in refusals} == {"insufficient_quota"}
    assert holder.usage()["remaining"]["budget"] == 2000 - used


def test_a_reply_is_cut_where_the_budget_ends_and_the_sdk_does_not_retry(team, admin):
    holder = new_key(team, budget=300)
    reply = holder.ask("x" * 100).json()
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", 300)
    with pytest.raises(openai.RateLimitError, match="300 tokens is spent") as caught:
        holder.client.with_options(max_retries=2).completions.create(model="chat", prompt="a")
    assert caught.value.type == "insufficient_quota"
    assert caught.value.request.headers["x-stainless-retry-count"] == "0"
    admin.http.patch(f"/admin/keys/{holder.id}", json={"budget": 1000})
    assert holder.ask().is_success


def test_a_request_that_waits_for_budget_can_hang_up_or_be_revoked(team, admin):
    holder = new_key(team, budget=2000, concurrency=3)
    with holder.stream(), ThreadPoolExecutor(1) as threads:
        with pytest.raises(openai.APITimeoutError):
            holder.stream(timeout=0.3)
        wait_for(lambda: holder.usage()["remaining"]["concurrency"] == 2)
        waiting = threads.submit(holder.ask)
        wait_for(lambda: holder.usage()["remaining"]["concurrency"] == 1)
        admin.http.delete(f"/admin/keys/{holder.id}")
        error(waiting.result(), 401)


def test_a_budget_counts_its_own_period_and_outlasts_a_restart(start, tmp_path):
    with start() as server:
        holders = [new_key(server, budget=500, budget_period=p) for p in ("day", "month", "total")]
        used = [holder.ask().json()["usage"]["total_tokens"] for holder in holders][-1]
    now = datetime.now(UTC)
    last_month = int(now.replace(day=1).timestamp()) - 86_400
    with Store(tmp_path).writing() as connection:
        books.write(
            connection, [entry(last_month, key_id=h.id, prompt_tokens=500) for h in holders]
        )
    with start() as server:
        daily, monthly, total = (Holder(server, holder.secret) for holder in holders)
        left = [each.usage()["remaining"]["budget"] for each in (daily, monthly, total)]
        assert left == [500 - used, 500 - used, 0]
        sums = total.usage()["usage"]
        assert [sums[period]["requests"] for period in ("day", "month", "total")] == [1, 1, 2]
        resets = datetime.fromtimestamp(monthly.usage()["remaining"]["budget_resets_at"], UTC)
        assert (resets.day, resets.hour, resets.month) == (1, 0, now.month % 12 + 1)
        assert "retry-after" not in total.ask().headers
        assert 0 < int(daily.ask("x" * 500).headers["retry-after"]) <= 86_400


@pytest.mark.heavy
def test_behind_200_queued_requests_another_key_takes_the_next_place(start, tmp_path):
    with start(model="max_running = 1\nmax_queue = 199") as server:
        busy, other = new_key(server), new_key(server)
        with ThreadPoolExecutor(1) as threads:
            first = busy.stream(delay=0.05, reply="x" * 1300)
            body = {"model": "chat", "messages": user("Hi"), "max_tokens": 2, "stream": True}
            queued = [busy.client.chat.completions.create(**body) for _ in range(199)]
            assert error(busy.http.post(CHAT, json=body), 503)["code"] == "queue_full"
            answer = threads.submit(list, other.stream("ok", 0))
            first.close()
            answer.result()
        assert all(list(stream) for stream in queued)
        order = [row["key_id"] for row in ledger(tmp_path)]
        assert (len(order), order.index(other.id)) == (201, 1)
        assert Holder(server, ADMIN).ask().is_success


def test_a_full_queue_takes_an_equal_share_from_each_owner_and_stays_bounded():
    queue = Queue(10)
    assert [sum(queue.enter(owner) for _ in range(50)) for owner in "abcd"] == [10, 5, 4, 1]
