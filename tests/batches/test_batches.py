import json
import time
from collections import Counter

import openai
import psutil
import pytest
from openai.types import Batch, FileObject

from tests.support.accounts import Holder, connect, ledger, new_key
from tests.support.batches import finished, line, progress, said, submit
from tests.support.metrics import wait_until_written
from tests.support.scripted import say
from tests.support.server import on_one_backend
from tests.support.wire import COMPLETIONS, COUNTING, EMBEDDINGS, error, strictly, user


@on_one_backend
def test_every_endpoint_with_real_models(server):
    short = {"max_tokens": 2, "temperature": 0}
    bodies = {
        "/v1/chat/completions": {"model": "chat", "messages": user("Hi")} | short,
        COMPLETIONS: {"model": "chat", "prompt": COUNTING} | short,
        "/v1/responses": {"model": "chat", "input": "Hi", "max_output_tokens": 2, "temperature": 0},
        EMBEDDINGS: {"model": "embed", "input": "Hi"},
    }
    for url, body in bodies.items():
        request = json.dumps({"custom_id": "a", "method": "POST", "url": url, "body": body})
        batch, [result], _ = finished(server.client, submit(server.client, [request], url))
        ours, live = result["response"]["body"], server.http.post(url, json=body).json()
        assert batch.usage.total_tokens == live["usage"]["total_tokens"]
        if url == "/v1/responses":
            assert ours["output"][0]["content"] == live["output"][0]["content"]
        else:
            assert (ours.get("choices"), ours.get("data")) == (
                live.get("choices"),
                live.get("data"),
            )


def test_files_and_batches_are_their_keys_alone(team):
    owner, other = new_key(team), new_key(team)
    client, data = owner.client, b"\0\xff" * 1_200_000
    files = [client.files.create(file=(f"{n}é.jsonl", data), purpose="batch") for n in range(3)]
    strictly(FileObject, owner.http.get(f"/v1/files/{files[0].id}").json())
    assert (files[0].filename, files[0].bytes) == ("0é.jsonl", len(data))
    assert client.files.content(files[0].id).content == data
    assert list(client.files.list(limit=2)) == files[::-1]
    assert list(client.files.list(purpose="batch_output")) == list(other.client.files.list()) == []
    batch, results, _ = finished(client, submit(client, [line("a")]))
    strictly(
        Batch,
        {
            k: v
            for k, v in owner.http.get(f"/v1/batches/{batch.id}").json().items()
            if k != "output_expires_after"
        }
        | {"usage": None},
    )
    assert (said(results), list(client.batches.list()), list(other.client.batches.list())) == (
        [("a", "a")],
        [batch],
        [],
    )
    for method, path in (
        *(("GET", f"files/{files[0].id}{rest}") for rest in ("", "/content")),
        ("DELETE", f"files/{files[0].id}"),
        ("GET", f"batches/{batch.id}"),
        ("POST", f"batches/{batch.id}/cancel"),
    ):
        error(other.http.request(method, f"/v1/{path}"), 404)
    with pytest.raises(openai.NotFoundError):
        other.client.batches.create(
            input_file_id=files[0].id, endpoint=COMPLETIONS, completion_window="24h"
        )
    assert client.files.delete(files[0].id).deleted
    error(owner.http.get(f"/v1/files/{files[0].id}/content"), 404)
    with connect(team.folder) as store:
        assert not store.execute(
            "SELECT 1 FROM file_parts WHERE file_id = ?", [files[0].id]
        ).fetchall()


def test_an_upload_that_is_wrong_or_too_large_is_refused(start):
    with start("max_file_mb = 1") as server:
        holder = new_key(server)
        with pytest.raises(openai.APIStatusError, match="max_file_mb"):
            holder.client.files.create(file=b"x" * 2 * 2**20, purpose="batch")
        with pytest.raises(openai.BadRequestError, match="purpose"):
            holder.client.files.create(file=b"x", purpose="fine-tune")
        assert "multipart" in error(holder.http.post("/v1/files", json={}), 400)["message"]
        assert not list(holder.client.files.list())
        assert (
            finished(holder.client, submit(holder.client, b"\n \n"))[0].errors.data[0].code
            == "empty_file"
        )


@pytest.mark.parametrize(
    ("newline", "encoding"),
    [("\r\n", "utf-8-sig"), ("\n\n \n", "utf-8"), ("\r\n", "utf-16"), ("\r", "utf-8")],
)
def test_a_file_as_people_save_it_is_an_ordinary_file(script, newline, encoding):
    lines = [json.dumps(json.loads(line(name)), ensure_ascii=False) for name in ("a", "é\u2028")]
    data = (newline.join(lines) + newline).encode(encoding)
    _, results, errors = finished(script.client, submit(script.client, data))
    assert (said(results), errors) == ([("a", "a"), ("é\u2028", "é\u2028")], [])


def test_a_bad_line_goes_to_the_error_file_with_its_number_and_cause(script):
    causes = {
        "{not json": "not valid JSON",
        "[1]": "one JSON object",
        line("a"): "Line 1 has the same",
        line("b", url=EMBEDDINGS): "`url` must be",
        line("c", stream=True): "cannot `stream`",
        line("d", temperature=9): "temperature",
        line("e", model="gpt-9"): "does not exist",
        '{"body": {}}': "custom_id",
        '{"custom_id": "\udcff"}': "not valid JSON",
    }
    data = "\n".join([line("a"), "", *causes, line("z")]).encode(errors="surrogateescape")
    batch, results, errors = finished(script.client, submit(script.client, data))
    assert said(results) == [("a", "a"), ("z", "z")]
    assert [each["error"]["line"] for each in errors] == list(range(3, 3 + len(causes)))
    assert all(
        cause in each["error"]["message"]
        for cause, each in zip(causes.values(), errors, strict=True)
    )
    assert (errors[5]["custom_id"], errors[5]["response"]["status_code"]) == ("d", 400)
    assert batch.request_counts.to_dict() == {"total": 11, "completed": 2, "failed": 9}


def test_a_batch_spends_the_budget_but_not_the_rates_and_shows_as_batch_usage(team, admin):
    holder = new_key(team, budget=500, rpm=2, concurrency=1)
    lines = [line(f"{n:02}", max_tokens=5) for n in range(20)]
    batch, results, errors = finished(holder.client, submit(holder.client, lines))
    assert len(results) > 5
    assert {each["error"]["code"] for each in errors} == {"insufficient_quota"}
    assert 450 < batch.usage.total_tokens == 500 - holder.usage()["remaining"]["budget"] <= 500
    query = {"start_time": int(time.time()) - 600, "api_key_ids": holder.id, "group_by": "batch"}
    for wanted, expected in (("true", [(True, len(results))]), ("false", [])):
        page = admin.http.get(
            "/v1/organization/usage/completions", params=query | {"batch": wanted}
        )
        rows = [row for bucket in page.json()["data"] for row in bucket["results"]]
        assert [(row["batch"], row["num_model_requests"]) for row in rows] == expected


def test_live_requests_pass_a_batch_and_a_cancelled_or_expired_one_loses_no_line(start):
    with start("public_metrics = true", "max_running = 2\nmax_queue = 0") as server:
        holder = new_key(server)
        lines = [line(str(n), "x" * 900, 0.05) for n in range(30)]
        batch = submit(holder.client, lines)
        # Otherwise the next batch could take both places, and this one have nothing to bill.
        wait_until_written(server, say("x" * 900, 0.05))
        _, queued = (submit(holder.client, lines) for _ in range(2))
        assert holder.ask("live").json()["choices"][0]["message"]["content"] == "live"
        # A key runs two at a time, and the third need not wait for them to be cancelled.
        assert (
            finished(holder.client, holder.client.batches.cancel(queued.id))[0].status
            == "cancelled"
        )
        assert holder.client.batches.cancel(batch.id).status == "cancelling"
        expiring = submit(holder.client, lines, window="1s")
        for each, status in ((batch, "cancelled"), (expiring, "expired")):
            ended, results, errors = finished(holder.client, each)
            assert (ended.status, results) == (status, [])
            assert Counter(e["error"]["code"] for e in errors) == {f"batch_{status}": 30}
        assert sum(row["completion_tokens"] for row in ledger(server.folder, outcome="cancelled"))


def test_lines_are_ordered_to_reuse_prefixes(start):
    """The cache holds two of the eight, and the file takes them in turn."""
    with start(model="context = 600\ncache_tokens = 1200\nmax_running = 2") as server:
        client = new_key(server).client
        lines = [
            line(
                str(n),
                messages=[{"role": "system", "content": str(n % 8) * 500}, *user(say(str(n)))],
            )
            for n in range(48)
        ]
        batch, results, _ = finished(client, submit(client, lines))
    assert said(results) == [(str(n), str(n)) for n in range(48)]
    assert batch.usage.input_tokens_details.cached_tokens >= 40 * 500


@pytest.mark.heavy
def test_after_a_killed_worker_and_a_killed_gateway_no_line_is_lost_or_billed_twice(
    start, tmp_path
):
    names = [f"{n:03}" for n in range(200)]
    with start() as server:
        holder = new_key(server)
        batch = submit(holder.client, [line(name, delay=0.03) for name in names])
        progress(holder.client, batch, 20)
        server.workers[0].kill()
        progress(holder.client, batch, 80)
    assert len(ledger(tmp_path)) < 200
    with start() as server:
        batch, results, errors = finished(Holder(server, holder.secret).client, batch)
    assert (said(results), errors) == ([(name, name) for name in names], [])
    rows = ledger(tmp_path)
    assert sorted(row["id"] for row in rows) == sorted(r["response"]["request_id"] for r in results)
    assert (
        sum(row["prompt_tokens"] + row["completion_tokens"] for row in rows)
        == batch.usage.total_tokens
    )


@pytest.mark.heavy
def test_a_large_file_is_not_held_in_memory(start):
    """The second has 90 MB more, and the allocator keeps some of what is freed."""
    small, large = peak_megabytes(start, (300, 1200), padding="x" * 100_000)
    assert large < small + 45


@pytest.mark.full_only
def test_memory_does_not_grow_with_the_lines(start):
    few, many = peak_megabytes(start, (5000, 50_000))
    assert many < few + 25


def peak_megabytes(start, counts, padding=""):
    """The gateway's, during a batch of each count of lines."""
    with start() as server:
        client, gateway, peaks = new_key(server).client, psutil.Process(server.process.pid), []
        for count in counts:
            batch = submit(client, [line(str(n), "a", padding=padding) for n in range(count)])
            peak = 0
            while (batch := client.batches.retrieve(batch.id)).status != "completed":
                peak = max(peak, gateway.memory_info().rss)
                time.sleep(0.1)
            assert batch.request_counts.completed == count
            peaks.append(peak / 1e6)
    print(peaks)
    return peaks
