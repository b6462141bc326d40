"""What all the console's pages share, in Chromium: files, keys, outages and small screens."""

import signal

import pytest
from playwright.sync_api import Error, expect

from gateway.apis.console.files import FILES
from tests.support import scripted
from tests.support.accounts import ADMIN, new_key
from tests.support.console import (
    go_to,
    in_time,
    last_reply,
    press,
    send,
    sign_in,
    wait_until_fresh,
)
from tests.support.scripted import say
from tests.support.server import serving, wait_for

pytestmark = pytest.mark.heavy

PAGES = ["Playground", "Decisions", "Connect", "Models", "Requests", "Usage", "Keys"]
BEFORE_STATE = "() => getComputedStyle(document.querySelector('.state'), '::before').content"
LINES = """link => {
    const range = document.createRange();
    range.selectNodeContents(link);
    return range.getClientRects().length;
}"""


def test_the_reference_opens_with_no_key_and_no_other_host(varied, visit, browser):
    (page := visit(varied, "chat", waits=False)).goto(f"{varied.origin}/docs")
    expect(page.get_by_text("/v1/chat/completions").first).to_be_attached()
    page.close()
    # Not through `visit`: Redoc asks for its maker's logo, which the page's policy blocks.
    with browser.new_page() as page:
        page.goto(f"{varied.origin}/redoc")
        expect(page.get_by_text("/v1/chat/completions").first).to_be_attached()


def test_the_files_are_public_and_the_browser_refuses_markup_from_scripts(varied, visit):
    for path in FILES:
        policy = varied.http.get(path).headers["content-security-policy"]
        assert "default-src 'none'" in policy
        assert "unsafe" not in policy
    assert varied.http.get("/console/..%2f__init__.py").status_code == 401
    page = visit(varied, "playground", waits=False)
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("() => { document.body.innerHTML = '<b>' }")


def test_a_plain_key_opens_no_admin_page_and_a_new_key_keeps_the_chat(varied, visit):
    page = visit(varied, "keys", "wrong", waits=False)
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("key")
    sign_in(page, new_key(varied).secret)
    expect(page.get_by_role("alert")).to_contain_text("needs an admin key")
    expect(page.get_by_role("link", name="Requests")).to_be_hidden()
    go_to(page, "Playground")
    wait_until_fresh(page)
    send(page, say("hello"))
    expect(last_reply(page).locator(".text")).to_have_text("hello")
    page.get_by_label("Message").fill("A draft")
    press(page, "Key")
    sign_in(page, ADMIN)
    expect(page.get_by_role("link", name="Requests")).to_be_visible()
    expect(page.locator(".message")).to_have_count(2)
    expect(page.get_by_label("Message")).to_have_value("A draft")

    press(page, "Key")
    with page.expect_navigation():
        press(page, "Forget key and chat")
    expect(page.get_by_label("API key")).to_be_visible()
    expect(page.locator(".message")).to_have_count(0)
    expect(page.get_by_label("Message")).to_have_value("")


def test_it_says_when_the_server_is_frozen_or_gone_and_recovers_by_itself(tmp_path, visit):
    second = '[models.second]\nsource = "c/d"\nbackend = "scripted"\npreload = false'
    with serving(tmp_path, scripted.config() + second) as server:
        page = visit(server, "admin", clock=True)
        banner = page.locator("#page-error")
        expect(page.locator("article h2")).to_have_text(["script", "second"])
        server.process.send_signal(signal.SIGSTOP)
        in_time(page, banner.get_by_text("does not answer. This is how things stood"), 9)
        assert page.evaluate(BEFORE_STATE) == '"was "'
        server.process.send_signal(signal.SIGCONT)
        expect(banner).to_be_hidden()
        wait_for(lambda: page.evaluate(BEFORE_STATE) == "none")

        go_to(page, "Playground")
        wait_until_fresh(page)
        send(page, say("So far" + "." * 1000, 0.1))
        expect(page.locator(".assistant .text")).to_contain_text("So far")
    expect(last_reply(page)).to_contain_text("The reply broke off here. The connection")
    expect(page.locator(".assistant .text")).to_contain_text("So far")

    go_to(page, "Models")
    expect(banner).to_contain_text("cannot be reached. This is how things stood")
    with serving(tmp_path, scripted.config(), "--port", server.origin.rpartition(":")[2]):
        expect(page.locator("article h2")).to_have_text(["script"])
        expect(banner).to_be_hidden()


def test_it_works_by_keyboard_in_both_themes_and_fits_a_phone_with_large_text(script, visit):
    page = visit(script, "playground", viewport={"width": 340, "height": 700}, color_scheme="dark")
    page.evaluate("() => { document.documentElement.style.fontSize = '200%' }")
    background = "() => getComputedStyle(document.body).backgroundColor"
    dark = page.evaluate(background)
    for name in PAGES:
        page.keyboard.press("Tab")
        expect(link := page.get_by_role("link", name=name)).to_be_focused()
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", name=name, level=1)).to_be_visible()
        wait_until_fresh(page)
        assert link.evaluate(LINES) == 1
        assert page.evaluate("() => document.documentElement.scrollWidth") == 340
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.reload()
    expect(page.locator("#theme")).to_have_text("Dark theme")
    assert page.evaluate(background) != dark
