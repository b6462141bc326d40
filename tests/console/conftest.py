import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    """Not for the whole run: Playwright's event loop would be in the way of async tests."""
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs the program chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_OFFLINE)


@pytest.fixture
def visit(browser):
    """Opens a page. The test fails if a script does, or if anything leaves the server."""
    contexts, problems = [], []

    def opened(server, name, **options):
        contexts.append(context := browser.new_context(**options))
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("console", lambda m: "Security Policy" in m.text and problems.append(m.text))
        page.on("request", lambda r: r.url.startswith(server.origin) or problems.append(r.url))
        page.goto(f"{server.origin}/#{name}")
        return page

    yield opened
    for context in contexts:
        context.close()
    assert not problems
