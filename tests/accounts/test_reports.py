import csv
import io
import json
import random
import time
from collections import Counter

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.admin.organization import UsageCompletionsResponse

from gateway.accounts import ledger
from gateway.accounts.reports import Report, totals
from gateway.cli.tables import Format
from gateway.settings import ServerSettings
from gateway.store.database import Store, connect
from gateway.store.tables import DAY
from tests.support import scripted
from tests.support.accounts import ADMIN, Holder, database_of, entry, new_key
from tests.support.server import CHAT_MODEL, EMBEDDING_MODEL, run, serving
from tests.support.wire import chat, complete, embed, error

# 2026-01-01, and ten days of requests from then.
START = 1_767_225_600
_random = random.Random(0)
ENTRIES = [
    entry(
        START + _random.choice([_random.randrange(10 * DAY), _random.randrange(10) * DAY]),
        task=_random.choice(["generate", "generate", "embed"]),
        key_id=_random.choice(["api-key", "k2"]),
        model=_random.choice(["script", "other"]),
        end_user=_random.choice(["", "ann", "bo"]),
        prompt_tokens=_random.randrange(50, 100),
        cached_tokens=_random.randrange(50),
        completion_tokens=_random.randrange(50),
    )
    for _ in range(600)
]
CHATS = [each for each in ENTRIES if each.task == "generate"]


@pytest.fixture(scope="module")
def history(team):
    store = connect(ServerSettings(home=team.folder, database=database_of(team.folder) or None))
    for group in (ENTRIES[:100], ENTRIES[100:]):
        with store.writing() as connection:
            ledger.write(connection, group)
    return store


@pytest.fixture
def usage(history, admin):
    return admin.client.admin.organization.usage


moments = st.one_of(st.integers(-DAY, 11 * DAY), st.integers(0, 10).map(lambda day: day * DAY))


@settings(max_examples=60)
@given(moments, moments, st.sampled_from([None, 60, 3600, DAY]))
def test_the_daily_sums_give_what_the_rows_do_for_any_span(history, first, second, width):
    start, end = START + min(first, second), START + max(first, second)
    expected = Counter()
    for each in ENTRIES:
        if start <= each.ended_at < end:
            bucket = each.ended_at // width * width if width else 0
            expected[bucket, each.end_user] += each.prompt_tokens
    with history.reading() as connection:
        rows = totals(connection, Report(start, end, width, ["end_user"]))
    assert {(row["bucket"], row["end_user"]): row["prompt_tokens"] for row in rows} == expected


@pytest.mark.parametrize(("width", "size"), [("1d", 7), ("1h", 24), ("1m", 60)])
def test_pages_of_buckets_tile_the_span(usage, width, size):
    start, end = START + 1234, START + (9 * DAY + 5 if size < 60 else 30_000)
    query = {"start_time": start, "end_time": end, "bucket_width": width}
    pages = [usage.completions(**query)]
    while pages[-1].has_more:
        pages.append(usage.completions(**query, page=pages[-1].next_page))
    assert (len(pages[0].data), pages[-1].next_page) == (size, None)
    buckets = [bucket for page in pages for bucket in page.data]
    assert [start, *(b.end_time for b in buckets)] == [*(b.start_time for b in buckets), end]
    for bucket in buckets:
        inside = [each for each in CHATS if bucket.start_time <= each.ended_at < bucket.end_time]
        expected = [sum(each.completion_tokens for each in inside)] if inside else []
        assert [result.output_tokens for result in bucket.results] == expected


def test_grouping_and_filters(usage):
    span = {"start_time": START, "end_time": START + 10 * DAY, "limit": 31}
    groups = ["model", "user_id", "api_key_id", "project_id", "batch"]
    filters = {"models": ["chat"], "user_ids": ["ann", "bo"], "api_key_ids": ["api-key"]}
    raw = usage.with_raw_response.completions(**span, group_by=groups, **filters)
    page = UsageCompletionsResponse.model_validate_json(raw.text, strict=True)
    found, expected = Counter(), Counter()
    for result in (result for bucket in page.data for result in bucket.results):
        assert (result.model, result.api_key_id, result.batch) == ("script", "api-key", False)
        found[result.user_id] += result.input_cached_tokens
    for each in CHATS:
        if (each.model, each.key_id) == ("script", "api-key") and each.end_user:
            expected[each.end_user] += each.cached_tokens
    assert found == expected
    for nothing in ({"batch": True}, {"project_ids": ["p"]}, {"api_key_ids": ["nobody"]}):
        assert not any(bucket.results for bucket in usage.completions(**span, **nothing).data)


@pytest.mark.parametrize(
    "query",
    [
        "limit=32",
        "end_time=1",
        "page=x",
        "page=page_1",
        "group_by[]=colour",
        "model=a",
        "bucket_width=1w",
    ],
)
def test_a_bad_query_names_its_parameter(admin, query):
    response = admin.http.get(f"/v1/organization/usage/completions?start_time={START}&{query}")
    assert error(response, 400)["param"].split("[")[0] == query.split("=")[0].split("[")[0]


@pytest.mark.heavy
def test_real_models_usage_adds_up_to_what_their_replies_said(tmp_path, home):
    for part in ("models", "downloads"):
        (tmp_path / part).symlink_to(home / part)
    began = int(time.time())
    config = f'[models.chat]\nsource = "{CHAT_MODEL}"\n[models.embed]\nsource = "{EMBEDDING_MODEL}"'
    with serving(tmp_path, config, "--api-key", ADMIN, "--backend", "llama") as server:
        holder = new_key(server, name="ada", budget=400)
        said = [
            chat(holder, max_tokens=4, n=2).usage,
            complete(holder, ["a b", "c"], max_tokens=3).usage,
        ]
        vectors = embed(holder, ["one text", "another"], user="ann").usage
        usage = Holder(server, ADMIN).client.admin.organization.usage
        [chats] = [r for b in usage.completions(start_time=began).data for r in b.results]
        by_key = usage.embeddings(start_time=began, group_by=["api_key_id", "user_id"])
        [embedded] = [result for bucket in by_key.data for result in bucket.results]
        assert (chats.input_tokens, chats.output_tokens, chats.num_model_requests) == (
            sum(each.prompt_tokens for each in said),
            sum(each.completion_tokens for each in said),
            2,
        )
        assert (embedded.api_key_name, embedded.user_id) == ("ada", "ann")
        assert embedded.input_tokens == vectors.prompt_tokens
        spent = sum(each.total_tokens for each in [*said, vectors])
        assert holder.usage()["remaining"]["budget"] == 400 - spent
        with pytest.raises(openai.RateLimitError):
            holder.client.embeddings.create(model="embed", input=["word " * 100] * 4)


def report(home, *arguments):
    result = run("usage", "--since", "2026-01-01", "--until", "2026-01-03", *arguments, home=home)
    assert result.returncode == 0, result.stderr
    return result.stdout


def fill(home, entries):
    with Store(home).writing() as connection:
        ledger.write(connection, entries)


def test_the_command_reports_by_day_key_and_model_with_cost(tmp_path):
    prices = "prices = { input = 2, cached_input = 0.5, output = 10 }"
    (tmp_path / "config.toml").write_text(scripted.config(model=prices))
    tokens = {"prompt_tokens": 3_000_000, "cached_tokens": 2_000_000, "completion_tokens": 100_000}
    days_and_models = [(0, "script"), (0, "script"), (1, "script"), (1, "free"), (2, "script")]
    fill(tmp_path, [entry(START + d * DAY, model=m, **tokens) for d, m in days_and_models])
    rows = json.loads(report(tmp_path, "--format", "json"))
    assert [(row["day"], row["model"], row["requests"], row["cost"]) for row in rows] == [
        ("2026-01-01", "script", 2, 8.0),
        ("2026-01-02", "free", 1, None),
        ("2026-01-02", "script", 1, 4.0),
    ]
    total = "total 4 12,000,000 8,000,000 400,000 0 12.000000"
    assert report(tmp_path).splitlines()[-1].split() == total.split()
    only = report(tmp_path, "--by", "Key", "--model", "a/b", "--format", "CSV")
    assert only.splitlines()[1] == "k,3,9000000,6000000,300000,0,12.000000"


def test_no_cell_runs_as_a_formula_or_steers_the_terminal(tmp_path):
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "  =1", "＝1", "\u200b=1"]
    cells = {text: f"'{text}" for text in formulas} | {"\t=1": r"'\t=1", "\u200b=1": r"'\u200b=1"}
    cells |= {'a,"é"': 'a,"é"', "a;=1": "a;'=1", "a\r\n=1": r"a\r\n=1"}
    cells |= {"\x1b[2J[red]": r"\x1b[2J[red]", "a\0\x7f\x9b\u202e": r"a\x00\x7f\x9b\u202e"}
    fill(tmp_path, [entry(START, end_user=text) for text in cells])
    printed = {form: report(tmp_path, "--by", "user", "--format", form) for form in Format}
    rows = csv.DictReader(io.StringIO(printed["csv"]))
    assert {row["user"] for row in rows} == set(cells.values())
    assert "\\x1b[2J[red]" in printed["table"]
    assert all(text.replace("\n", "").replace("\r", "").isprintable() for text in printed.values())
