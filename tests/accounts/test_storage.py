"""What a key can make the store hold."""

import json

import openai
import pytest

from tests.support.accounts import database_of, new_key
from tests.support.batches import finished, line, submit
from tests.support.scripted import say
from tests.support.server import wait_for
from tests.support.storage import disk_bytes, rows, stored_bytes
from tests.support.wire import error, user

PATH = "/v1/responses"


def thought(size):
    # It does not repeat, so neither PostgreSQL nor our own pieces can shorten it.
    text = " ".join(f"{n * 2654435761 % 10**9:09}" for n in range(size // 10))
    return {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]}


def create(holder, items=(), **fields):
    body = {"model": "chat", "input": [*items, *user(say("ok"))]} | fields
    return holder.http.post(PATH, json=body)


def test_an_item_is_stored_once_and_its_room_comes_back_with_the_last_response(team):
    holder, item = new_key(team), thought(3_000_000)
    ids = [create(holder, [item]).json()["id"]]
    for _ in range(8):
        ids.append(create(holder, previous_response_id=ids[-1]).json()["id"])
    ids.insert(0, create(holder, [item]).json()["id"])
    assert 3_000_000 < stored_bytes(team.folder, holder.id) < 3_100_000
    full = disk_bytes(team.folder)
    for id_ in ids[:-1]:
        holder.client.responses.delete(id_)
    [first, *rest] = holder.client.responses.input_items.list(ids[-1], order="asc", limit=7)
    assert (first.content[0].text, len(rest)) == (item["content"][0]["text"], 17)
    assert create(holder, previous_response_id=ids[-1], store=False).is_success
    holder.client.responses.delete(ids[-1])
    assert stored_bytes(team.folder, holder.id) == 0
    assert disk_bytes(team.folder) < full - 2_900_000
    if not database_of(team.folder):
        wait_for(lambda: (team.folder / "hearthgate.db").stat().st_size < full - 2_900_000)


@pytest.mark.heavy
def test_a_response_outlives_an_earlier_one_that_has_expired(start, tmp_path):
    with start() as server:
        holder = new_key(server)
        first = create(holder, [thought(5000)]).json()["id"]
        second = create(holder, previous_response_id=first).json()["id"]
        items = holder.http.get(f"{PATH}/{second}/input_items").json()
    rows(tmp_path, f"UPDATE responses SET expires_at = 1 WHERE id = '{first}'")
    with start() as server:
        left = "SELECT 1 FROM responses UNION ALL SELECT 1 FROM loose_pieces"
        wait_for(lambda: len(rows(tmp_path, left)) == 1)
        listed = server.http.get(f"{PATH}/{second}/input_items", headers=holder.http.headers)
        assert (listed.json(), len(items["data"])) == (items, 4)


@pytest.mark.heavy
def test_a_response_with_as_many_parts_as_a_body_may_have(team):
    holder = new_key(team)
    items = [{"role": "user", "content": [{}] * 10_000}] * 24
    first = create(holder, items).json()
    size = stored_bytes(team.folder, holder.id)
    second = create(holder, previous_response_id=first["id"]).json()
    assert (first["store"], second["store"]) == (True, True)
    assert stored_bytes(team.folder, holder.id) < size + 10_000
    listed = holder.http.get(f"{PATH}/{second['id']}/input_items?order=asc&limit=25").json()
    assert [len(item["content"]) for item in listed["data"]] == [10_000] * 24 + [1]


@pytest.mark.heavy
def test_one_quota_covers_responses_files_and_batches(start, tmp_path):
    with start("max_storage_mb = 1", "max_running = 2") as server:
        holder, other = new_key(server), new_key(server)
        client, upload = holder.client, {"file": b"x" * 600_000, "purpose": "batch"}
        file = client.files.create(**upload)
        refusal = error(create(holder, [thought(600_000)]), 400)
        assert (refusal["code"], "max_storage_mb" in refusal["message"]) == ("storage_full", True)
        assert holder.usage()["usage"]["total"]["requests"] == 0
        assert create(holder, [thought(600_000)], store=False).is_success
        with pytest.raises(openai.BadRequestError, match="max_storage_mb"):
            client.batches.create(input_file_id=file.id, endpoint=PATH, completion_window="24h")
        other.client.files.create(**upload)
        client.files.delete(file.id)
        made = create(holder, [thought(600_000)]).json()
        with pytest.raises(openai.BadRequestError, match="max_storage_mb"):
            client.files.create(**upload)
        client.responses.delete(made["id"])
        assert stored_bytes(tmp_path, holder.id) == 0

        tiny = [json.dumps({"custom_id": str(n), "body": {}}) for n in range(5000)]
        batch, _, _ = finished(client, submit(client, tiny))
        assert (batch.status, batch.errors.data[0].code) == ("failed", "storage_full")
        wait_for(lambda: not rows(tmp_path, "SELECT 1 FROM batch_lines"))

        large = [line(str(n), "x" * 40, logprobs=True, top_logprobs=20) for n in range(60)]
        batch, results, errors = finished(client, submit(client, large))
        assert (batch.status, len(results + errors)) == ("completed", 60)
        assert {each["error"]["code"] for each in errors} == {"storage_full"}
        assert holder.usage()["usage"]["total"]["requests"] == 2 + len(results)
        wait_for(lambda: not rows(tmp_path, "SELECT 1 FROM batch_lines"))
        for file in list(client.files.list()):
            client.files.delete(file.id)
        assert stored_bytes(tmp_path, holder.id) == 2 * 1024


def test_a_file_of_mostly_bad_lines_fails_whole_and_stores_nothing_more(team):
    holder = new_key(team, budget=1)
    batch, _, errors = finished(holder.client, submit(holder.client, ["x"] * 30_000))
    assert (batch.status, errors) == ("failed", [])
    assert "Line 101: The line is not valid JSON" in batch.errors.data[0].message
    assert stored_bytes(team.folder, holder.id) < 62_000
    some = [each for n in range(110) for each in (json.dumps({"custom_id": "a", "body": {}}), "x")]
    assert len(finished(holder.client, submit(holder.client, some))[2]) == 220


def test_uploads_and_new_batches_count_as_requests(team):
    client = new_key(team, rpm=2, concurrency=1).client
    batch = submit(client, [line("a")])
    with pytest.raises(openai.RateLimitError, match="2 requests a minute"):
        client.files.create(file=b"x", purpose="batch")
    with pytest.raises(openai.RateLimitError, match="2 requests a minute"):
        client.batches.create(
            input_file_id=batch.input_file_id, endpoint=PATH, completion_window="24h"
        )
    assert finished(client, batch)[0].request_counts.completed == 1


def test_a_key_that_has_reached_its_limits_can_still_read_and_delete(team):
    holder = new_key(team, rpm=1)
    made = create(holder).json()
    assert holder.http.get(f"{PATH}/{made['id']}").json() == made
    assert len(holder.client.responses.input_items.list(made["id"]).data) == 1
    assert holder.http.delete(f"{PATH}/{made['id']}").is_success
