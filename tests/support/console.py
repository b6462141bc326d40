"""What a person does in the console."""

from playwright.sync_api import expect

from tests.support.accounts import ADMIN, bearer
from tests.support.server import wait_for

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


def load(server, name):
    """Beforehand, since a first conversion can take longer than a page is waited for."""
    path = f"/admin/models/{name}/load"
    server.http.post(path, headers=bearer(ADMIN), timeout=600).raise_for_status()


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def wait_until_fresh(page):
    expect(page.locator("section:not([hidden])")).to_have_attribute("data-state", "fresh")


def go_to(page, name):
    page.get_by_role("link", name=name).click()
    expect(page.get_by_role("heading", name=name, level=1)).to_be_visible()


def sign_in(page, secret):
    page.get_by_label("API key").fill(secret)
    page.keyboard.press("Enter")


def choose_model(page, name):
    page.locator("section:not([hidden]) select[name=model]:visible").select_option(name)


def send(page, text):
    """Returns the body of the request."""
    expect(page.locator("#send")).to_be_visible()
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def last_reply(page):
    """Once it has ended."""
    expect(page.locator("#send")).to_be_visible()
    return page.locator(".message.assistant").last


def figure(pane, name):
    return pane.locator(f"dt:text-is('{name}') + dd").first


def in_time(page, locator, seconds):
    """Moves the page's clock on, `seconds` at a time, until `locator` shows."""
    wait_for(lambda: page.clock.fast_forward(1000 * seconds) or locator.is_visible())


def setups(holder, **query):
    response = holder.http.get("/v1/connect", params=query)
    assert response.status_code == 200, response.text
    return {each["title"]: each for each in response.json()["data"]}
