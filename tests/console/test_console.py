"""Each page of the console, in Chromium."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import Error, expect

from gateway.apis.console.files import FILES
from tests.support import scripted
from tests.support.accounts import ADMIN, Holder, ledger, new_key
from tests.support.scripted import say
from tests.support.server import CHAT_MODEL, serving, wait_for

pytestmark = pytest.mark.heavy

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
ALIASED = 'aliases = ["chat"]'


@pytest.fixture(scope="module")
def real(tmp_path_factory, home):
    folder = tmp_path_factory.mktemp("console")
    (folder / "presets").mkdir()
    (folder / "presets" / "broken.json").write_text("{")
    config = f'[server]\npreset_dir = "presets"\n[models.chat]\nsource = "{CHAT_MODEL}"\n'
    with serving(folder, config + 'backend = "llama"\ncontext = 2048', home=home) as server:
        yield server


@pytest.fixture
def guarded(tmp_path):
    with serving(tmp_path, scripted.config(model=ALIASED), "--api-key", ADMIN) as server:
        yield server


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def send(page, text):
    expect(page.locator("#chat-settings option")).not_to_have_count(0)
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def sign_in(page, secret):
    page.get_by_label("API key").fill(secret)
    page.keyboard.press("Enter")


def figure(pane, name):
    return pane.locator(f"dt:text-is('{name}') + dd")


def test_the_reference_opens_with_no_key_and_no_other_host(guarded, visit, browser):
    (page := visit(guarded, "chat")).goto(f"{guarded.origin}/docs")
    expect(page.get_by_text("/v1/chat/completions").first).to_be_attached()
    # Not through `visit`: Redoc asks for its maker's logo, which the page's policy blocks.
    with browser.new_page() as page:
        page.goto(f"{guarded.origin}/redoc")
        expect(page.get_by_text("/v1/chat/completions").first).to_be_attached()


def test_the_files_are_public_and_the_browser_refuses_markup_from_scripts(guarded, visit):
    for path in FILES:
        policy = guarded.http.get(path).headers["content-security-policy"]
        assert "default-src 'none'" in policy
        assert "unsafe" not in policy
    assert guarded.http.get("/console/..%2f__init__.py").status_code == 401
    with pytest.raises(Error, match="TrustedHTML"):
        visit(guarded, "playground").evaluate("() => { document.body.innerHTML = '<b>' }")


def test_a_chat_streams_under_its_settings_and_shows_its_speed_and_cache(real, visit):
    page = visit(real, "playground")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("20")
    send(page, "What is the capital of France?")
    replies = page.locator(".message.assistant")
    expect(replies.last).to_contain_text(re.compile(r"Paris.* tokens/s", re.DOTALL))
    page.get_by_label("JSON Schema").fill('{"enum": ["Rome"]}')
    send(page, "And of Italy?")
    expect(replies.last).to_contain_text(re.compile(r'^"Rome".* [1-9]\d* of \d+ prompt tokens'))


def test_markup_stays_text_and_stop_ends_the_work(script, visit):
    page = visit(script, "playground")
    with page.expect_response("**/chat/completions") as sent:
        send(page, MARKUP + say(f"<think>{MARKUP}</think>{MARKUP}" + "x" * 400, 0.02))
    expect(page.locator(".assistant .text")).to_contain_text(MARKUP)
    expect(page.locator(".assistant details")).to_contain_text(MARKUP)
    press(page, "Stop")
    expect(page.locator(".assistant")).to_contain_text("Stopped")
    assert script.record(sent.value.headers["x-request-id"])["outcome"] == "cancelled"
    assert page.locator("#messages").locator("img, b").count() == 0


def test_a_failed_message_comes_back_with_the_cause(script, visit):
    page = visit(script, "playground")
    for text, cause in [("x" * 5000, "too long"), (say("a☹"), "the device fell over")]:
        send(page, text)
        expect(page.get_by_role("alert")).to_contain_text(cause)
        expect(page.get_by_label("Message")).to_have_value(text)


@pytest.mark.parametrize("language", ["curl", "python"])
def test_the_code_that_is_shown_makes_the_same_request(script, visit, language):
    if language == "curl" and not shutil.which("curl"):
        pytest.skip("needs the program curl")
    page, awkward = visit(script, "playground"), 'it\'s $(exit) `x` \\n "é" true\n'
    expect(page.locator("#chat-settings option")).to_have_count(1)
    page.get_by_label("Message").fill(awkward)
    page.get_by_label("JSON Schema").fill(json.dumps({"const": [awkward, None, True]}))
    press(page, "View code")
    page.get_by_label("Language").select_option(language)
    code = page.locator("#code-dialog pre").text_content()
    program = "sh" if language == "curl" else sys.executable
    variables = os.environ | {"OPENAI_API_KEY": "any"}
    printed = subprocess.check_output([program, "-c", code], text=True, env=variables)
    text = json.loads(printed)["choices"][0]["message"]["content"] if program == "sh" else printed
    assert json.loads(text) == [awkward, None, True]


def test_a_preset_is_compared_with_constrained_json(real, visit):
    page = visit(real, "decisions")
    expect(page.locator("#skipped")).to_contain_text("broken.json: it is not valid JSON")
    for words, count in [("28 fields", 28), ("255 choices", 1), ("review", 5)]:
        label = page.locator("[name=preset] option", has_text=words).text_content()
        page.get_by_label("Preset").select_option(label=label)
        schema = json.loads(page.locator("#decision-form [name=schema]").input_value())
        assert len(schema["properties"]) == count
    page.get_by_label("Compare with").select_option("constrained")
    press(page, "Compare")
    expect(page.locator("#verdict")).to_contain_text(re.compile(r"\d× (faster|slower)"))
    assert page.locator(".answer h3").all_text_contents() == list(schema["properties"])
    assert list(json.loads(page.locator("#written pre").text_content())) == [*schema["properties"]]
    for pane in (page.locator("#written"), page.locator("#scored")):
        expect(figure(pane, "Valid")).to_have_text("Yes")
        assert int(figure(pane, "Passes").text_content()) > 1


@pytest.mark.parametrize(
    ("written", "valid", "verdict"),
    [
        ('{"x": "a"}', "Yes", "agree on every field"),
        ('{"x": "a", "x": "b"}', "Yes", "disagree on 1 of 1 field: x"),
        ('{"x": "a", "x": "<b>"}', "No: 1 field", "disagree"),
        ('{"x": "a", "x": 1}', "Yes", "disagree"),
        ('{"x": "a", "x": "1"}', "No: 1 field", "disagree"),
        ('{"x": "a"', "Not JSON", "nothing to compare"),
    ],
)
def test_the_comparison_finds_invalid_json_and_disagreement(script, visit, written, valid, verdict):
    page = visit(script, "decisions")
    schema = page.locator("#decision-form [name=schema]")
    expect(schema).not_to_have_value("")
    schema.fill(json.dumps({"properties": {"x": {"enum": ["b", "a", 1, MARKUP]}}}))
    page.locator("[name=input]").fill(say(written))
    press(page, "Compare")
    expect(page.locator("#verdict")).to_contain_text(verdict)
    expect(figure(page.locator("#written"), "Valid")).to_have_text(valid)
    expect(page.locator(".option.best")).to_have_text("a100.0%")
    assert page.locator("main").locator("img, b").count() == 0


def test_it_asks_for_a_key_and_a_plain_one_does_not_open_the_admin_page(guarded, visit):
    page = visit(guarded, "admin")
    sign_in(page, "wrong")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("key")
    sign_in(page, new_key(guarded).secret)
    expect(page.get_by_role("alert")).to_contain_text("needs an admin key")
    page.get_by_role("link", name="Playground").click()
    send(page, say("hello"))
    expect(page.locator(".assistant .text")).to_have_text("hello")
    press(page, "Key")
    sign_in(page, ADMIN)
    expect(page.locator(".message")).to_have_count(0)


def test_a_key_is_created_charted_and_revoked(guarded, visit):
    page = visit(guarded, "admin")
    sign_in(page, ADMIN)
    press(page, "Create key")
    page.get_by_role("dialog").get_by_label("Name").fill(MARKUP)
    page.get_by_label("Requests a minute").fill("7")
    press(page, "Create")
    expect(page.locator("#secret-dialog")).to_be_visible()
    holder = Holder(guarded, page.locator("#secret-dialog pre").text_content())
    press(page, "Done")
    assert holder.ask().headers["x-ratelimit-limit-requests"] == "7"
    [row] = ledger(guarded.folder)
    page.get_by_label("Period", exact=True).select_option(label="Last 24 hours")
    counts = ["1", str(row["prompt_tokens"]), str(row["completion_tokens"])]
    expect(page.locator("#by-key td")).to_have_text([MARKUP, *counts])
    expect(page.locator("#by-model td")).to_have_text(["script", *counts])
    assert page.locator("#by-key .chart .series-0").bounding_box()["height"] > 100
    press(page, f"Revoke {MARKUP}")
    press(page.get_by_role("dialog"), "Revoke")
    expect(page.locator("#keys")).to_contain_text("revoked")
    expect(page.locator("#new-key")).to_be_focused()
    assert holder.ask().status_code == 401
    assert page.locator("main, dialog").locator("img, b").count() == 0


def test_the_first_key_does_not_lock_the_console_out(tmp_path, visit):
    with serving(tmp_path, scripted.config()) as server:
        page = visit(server, "admin")
        press(page, "Create key")
        page.get_by_role("dialog").get_by_label("Name").fill("first")
        press(page, "Create")
        press(page, "Done")
        assert server.http.get("/v1/models").status_code == 401
        page.reload()
        expect(page.locator("#keys")).to_contain_text("firstactiveadmin")


def test_models_and_adapters_load_and_unload_and_the_queue_is_live(guarded, visit):
    (guarded.folder / "adapters").mkdir()
    (guarded.folder / "adapters" / "a.gguf").touch()
    page, admin = visit(guarded, "admin"), Holder(guarded, ADMIN)
    sign_in(page, ADMIN)
    card = page.get_by_role("article", name="script")
    with admin.stream(delay=0.2):
        expect(figure(card, "Active")).to_have_text("1")
        expect(card).to_contain_text(re.compile(r"Cache: [1-9][\d,]* tokens running"))
    expect(figure(card, "Active")).to_have_text("0")

    press(page, "Load adapter")
    page.get_by_role("dialog").get_by_label("Name").fill("extra")
    for path in ("../outside", "a.gguf"):
        page.get_by_label("Path in the adapter folder").fill(path)
        press(page.get_by_role("dialog"), "Load")
        if path != "a.gguf":
            expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(path)
    press(card, "Unload extra")
    wait_for(lambda: "extra" not in admin.http.get("/v1/models").text)

    for action, state in [("Unload", "unloaded"), ("Load", "ready")]:
        press(card, action)
        expect(card.locator(".badge")).to_have_text([state])
        assert admin.http.get("/admin/models/script").json()["state"] == state


def test_it_works_by_keyboard_in_both_themes_and_fits_a_phone(script, visit):
    page = visit(script, "playground", viewport={"width": 340, "height": 700}, color_scheme="dark")
    background = "() => getComputedStyle(document.body).backgroundColor"
    dark = page.evaluate(background)
    for name, landmark in [
        ("Playground", "#send"),
        ("Decisions", "#compare"),
        ("Admin", "article"),
    ]:
        page.keyboard.press("Tab")
        expect(page.get_by_role("link", name=name)).to_be_focused()
        page.keyboard.press("Enter")
        expect(page.locator(landmark)).to_be_visible()
        assert page.evaluate("() => document.documentElement.scrollWidth") == 340
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.reload()
    expect(page.locator("#theme")).to_have_text("Dark theme")
    assert page.evaluate(background) != dark
