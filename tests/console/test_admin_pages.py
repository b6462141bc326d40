"""The pages for models, requests, usage, keys and clients, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.support import scripted
from tests.support.accounts import ADMIN, Holder, ledger, new_key
from tests.support.console import MARKUP, choose_model, figure, go_to, load, press, wait_until_fresh
from tests.support.hub import REPO, hub
from tests.support.scripted import say
from tests.support.server import serving, wait_for
from tests.support.tiny_gguf import write_gguf
from tests.support.wire import user

pytestmark = pytest.mark.heavy


def card_of(page, name):
    return page.get_by_role("article", name=name, exact=True)


def test_models_and_adapters_load_and_unload_and_the_queue_is_live(varied, visit):
    page, admin = visit(varied, "models", ADMIN), Holder(varied, ADMIN)
    card = card_of(page, "script")
    with admin.stream(delay=0.2):
        expect(figure(card, "Active")).to_have_text("1")
        expect(card).to_contain_text(re.compile(r"Cache: [1-9][\d,]* tokens running"))
    expect(figure(card, "Active")).to_have_text("0")

    press(page, "Load adapter")
    (dialog := page.get_by_role("dialog")).get_by_label("Name").fill("extra")
    for path in ("../outside", "a.gguf"):
        page.get_by_label("Path in the adapter folder").fill(path)
        press(dialog, "Load")
        if path != "a.gguf":
            expect(dialog.get_by_role("alert")).to_contain_text(path)
    press(card, "Unload extra")
    expect(card.get_by_text("extra")).to_have_count(0)
    assert "extra" not in admin.http.get("/v1/models").text

    for action, state in [("Unload", "unloaded"), ("Load", "ready")]:
        press(card, action)
        expect(card.locator(".state")).to_have_text(state)
        assert admin.http.get("/admin/models/script").json()["state"] == state


def test_each_kind_of_model_says_what_it_is(varied, visit):
    load(varied, "embed")
    page = visit(varied, "models", ADMIN)
    embed, thinker, remote = (card_of(page, name) for name in ("embed", "thinker", "remote"))
    expect(embed.locator(".chip")).to_have_text(["embedding"])
    expect(figure(embed, "Dimensions")).to_have_text("384")
    expect(figure(embed, "On the disk")).to_contain_text(re.compile(r"4\d MB converted"))
    expect(thinker.locator(".chip")).to_contain_text(["tools", "thinking"])
    expect(figure(thinker, "Thinking format")).to_contain_text("think")
    expect(figure(thinker, "Tool call format")).to_have_text("generic")
    # Nobody knows whether it is up, and it is not ours to load.
    expect(remote.locator(".badge")).to_have_text(["upstream"])
    expect(remote.get_by_role("button")).to_have_count(0)


def test_a_model_is_added_with_its_progress_and_removed_with_its_files(tmp_path, visit):
    (repo := tmp_path / "repo").mkdir()
    write_gguf(repo / "tiny-Q8_0.gguf")
    (repo / "stall").touch()
    cache, name = tmp_path / "cache", "tiny-GGUF:Q8_0"
    with (
        hub(repo) as (address, _),
        serving(
            tmp_path, scripted.config(), HF_ENDPOINT=address, HF_HUB_CACHE=str(cache)
        ) as server,
    ):
        page = visit(server, "models")
        news, adding = page.locator("#models-news"), card_of(page, f"Adding {name}")
        press(page, "Add model")
        page.get_by_label("Source").fill("/etc/passwd")
        press(page, "Add")
        expect(page.get_by_role("alert")).to_contain_text("should be a hub repository")
        page.get_by_label("Source").fill(f"{REPO}:Q8_0")
        page.get_by_label("Context in tokens").fill("9999")
        press(page, "Add")
        expect(adding).to_contain_text(re.compile(r"downloading.*tiny-Q8_0.gguf · \d+ kB of \d+"))
        press(adding, f"Cancel adding {name}")
        expect(adding).to_have_count(0)
        (repo / "stall").unlink()
        press(news, "Edit and try again")
        press(page, "Add")
        expect(news).to_contain_text("at most 512")
        press(news, "Edit and try again")
        page.get_by_label("Context in tokens").fill("256")
        press(page, "Add")
        expect(figure(card := card_of(page, name), "How it was fitted")).to_contain_text("256 tok")
        stored = figure(card, "Disk").text_content()

        expect(card_of(page, "script").get_by_text("Remove", exact=True)).to_be_hidden()
        press(card, f"Remove {name}")
        page.get_by_label("Delete its files too").check()
        press(page.get_by_role("dialog"), "Remove")
        expect(news).to_contain_text(f"That freed {stored}.")
        expect(card).to_have_count(0)
        assert not list(cache.rglob("*.gguf"))


def test_requests_say_where_the_time_went_and_why_the_cache_missed(varied, visit):
    page, holder = visit(varied, "requests", ADMIN), new_key(varied, name=f"asker{MARKUP}")
    for hour in (1, 2):
        system = {"role": "system", "content": f"It is {hour} and all is well."}
        timings = holder.ask(messages=[system, *user(say("ok", 0.01))]).json()["timings"]
    holder.ask(model="remote")
    holder.client.embeddings.create(model="embed", input="A cat")
    holder.ask(model="nobody")
    page.get_by_label("Filter").fill("ASKER")
    expect(rows := page.locator(".request")).to_have_count(5)
    refused, embedded, relayed, parted, first = rows.all()
    expect(refused).to_contain_text("model not foundfailed")
    expect(embedded).to_contain_text(f"embed · {holder.name}4 in")
    expect(figure(relayed, "Time")).to_contain_text("Another server did the work")
    expect(figure(first, "Cache")).to_contain_text("had not sent this prompt before")
    parted.locator("summary").click()
    expect(figure(parted, "Cache")).to_contain_text("in message 1 (system), at character 7")
    number, unit = figure(parted, "Writing").inner_text().split()
    shown = float(number) * {"ms": 1, "s": 1000}[unit]
    assert shown == pytest.approx(timings["generation_ms"], abs=5.1)
    assert "all is well" not in page.content()


def test_a_key_is_created_edited_charted_and_revoked(varied, visit):
    page, name = visit(varied, "keys", ADMIN), f"bob{MARKUP}"
    dialog = page.get_by_role("dialog")
    press(page, "Create key")
    dialog.get_by_label("Name").fill(name)
    page.get_by_label("Requests a minute").fill("7")
    page.get_by_label("All, with any").uncheck()
    press(page, "Create")
    expect(dialog.get_by_role("alert")).to_contain_text("at least one model")
    page.get_by_label("script, also chat").check()
    press(page, "Create")
    expect(page.locator("#secret-dialog")).to_be_visible()
    holder = Holder(varied, page.locator("#secret-dialog pre").text_content())
    press(page, "Done")
    assert holder.ask().headers["x-ratelimit-limit-requests"] == "7"
    assert holder.ask(model="tuned").status_code == 404

    press(page, f"Edit {name}")
    expect(page.get_by_label("Requests a minute")).to_have_value("7")
    page.get_by_label("Requests a minute").clear()
    dialog.get_by_label("tuned").check()
    listings = []
    page.route("**/admin/keys", lambda route: listings.append(route), times=1)
    with page.expect_response("**/admin/keys/*") as saved:
        press(page, "Save")
    assert saved.value.request.post_data_json == {"models": ["script", "tuned"], "rpm": None}
    own = holder.usage()["key"]
    assert (own["models"], own["rpm"]) == (["script", "tuned"], None)

    press(page, f"Revoke {name}")
    expect(dialog).not_to_contain_text("last admin key")
    # The list comes late, so the button that has opened the dialog is replaced behind it.
    wait_for(lambda: dialog.is_visible() and listings)[0].continue_()
    expect(page.locator("#key-list li", has_text=name)).to_contain_text("script, tuned")
    press(dialog, "Revoke")
    expect(page.locator("#key-list li", has_text=name)).to_contain_text("revoked")
    expect(page.locator("#new-key")).to_be_focused()
    assert holder.ask().status_code == 401

    new_key(varied, name=name).ask("a longer reply")
    go_to(page, "Usage")
    page.get_by_label("Period", exact=True).select_option(label="Last 24 hours")
    expect(page.locator("#by-key .chart > div")).to_have_count(24)
    expect(rows := page.locator("#by-key tr", has_text=name)).to_have_count(2)
    [row] = ledger(varied.folder, key_id=own["id"])
    counts = ["1", str(row["prompt_tokens"]), str(row["completion_tokens"])]
    expect(rows.last.locator("td")).to_have_text([f"{name} (revoked, {own['hint']}…)", *counts])
    expect(page.locator("#by-model td", has_text="script")).to_be_visible()
    expect(page.locator("#by-key .chart .series-0").last).to_be_visible()


def test_a_long_name_pushes_no_figure_out_of_sight(varied, visit):
    new_key(varied, name=(name := "w" * 60)).ask()
    page = visit(varied, "usage", ADMIN)
    expect(table := page.locator("#by-key .scrolls")).to_contain_text(name)
    assert table.evaluate("box => box.scrollWidth <= box.clientWidth")


def test_the_first_key_does_not_lock_the_console_out_and_the_last_warns(tmp_path, visit):
    with serving(tmp_path, scripted.config(model="preload = false")) as server:
        page = visit(server, "keys")
        dialog = page.get_by_role("dialog")
        press(page, "Create key")
        dialog.get_by_label("Name").fill("first")
        press(page, "Create")
        press(page, "Done")
        assert server.http.get("/v1/models").status_code == 401
        page.reload()
        expect(page.locator("#key-list")).to_contain_text("firstactiveadminyours")
        press(page, "Edit first")
        expect(dialog).not_to_contain_text("last admin key")
        dialog.get_by_label("Admin").uncheck()
        expect(dialog).to_contain_text("This is the last admin key")
        press(dialog, "Cancel")
        press(page, "Revoke first")
        expect(dialog).to_contain_text("This is the last admin key")


def test_an_ordinary_key_sees_its_own_usage_models_and_settings(varied, visit):
    holder = new_key(varied, budget=1000, budget_period="month", models=["script", "embed"])
    used = holder.ask().json()["usage"]
    load(varied, "embed")
    page = visit(varied, "usage", holder.secret)
    counts = ["In all", "1", str(used["prompt_tokens"]), "0", str(used["completion_tokens"])]
    expect(page.locator("#own-usage tr").last.locator("td")).to_have_text(counts)
    left = 1000 - used["total_tokens"]
    expect(page.locator("#own-limits")).to_contain_text(f"{left} of 1,000 tokens for this month")
    expect(page.get_by_text("Everyone")).to_be_hidden()

    go_to(page, "Models")
    expect(page.locator("article h2")).to_have_text(["script", "embed"])
    expect(page.locator("main").get_by_role("button")).to_have_count(0)

    go_to(page, "Connect")
    wait_until_fresh(page)
    page.get_by_label("Claude Code").check()
    expect(code := page.locator("#setup pre")).to_contain_text(f"BASE_URL={varied.origin}\n")
    expect(page.locator("#setup-warning")).to_contain_text("Claude Code needs about 64,000")
    choose_model(page, "embed")
    expect(code).to_contain_text(f"{varied.origin}/v1/embeddings")
    expect(page.get_by_label("Claude Code")).to_have_count(0)
    assert holder.secret not in page.content()
