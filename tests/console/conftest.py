import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import scripted
from tests.support.accounts import ADMIN, bearer
from tests.support.console import sign_in, wait_until_fresh
from tests.support.server import CHAT_MODEL, EMBEDDING_MODEL, serving
from tests.support.templates import THINKING

_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
_MICROPHONE = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    """Not for the whole run: Playwright's event loop would be in the way of async tests."""
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs the program chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*_OFFLINE, *_MICROPHONE])


@pytest.fixture
def visit(browser):
    """Opens a page. The test fails if a script does, or if anything leaves the server."""
    contexts, problems = [], []

    def opened(server, name, key=None, waits=True, clock=False, **options):
        contexts.append(context := browser.new_context(**options))
        context.set_default_timeout(120_000)
        page, own = context.new_page(), (server.origin, "data:", f"blob:{server.origin}")
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("console", lambda m: "Security Policy" in m.text and problems.append(m.text))
        page.on("request", lambda r: r.url.startswith(own) or problems.append(r.url))
        if clock:
            page.clock.install()
        page.goto(f"{server.origin}/#{name}")
        if key:
            sign_in(page, key)
        if waits:
            wait_until_fresh(page)
        return page

    yield opened
    for context in contexts:
        # Users' text that had become markup would have made one of these.
        problems += [page.url for page in context.pages if page.locator("b, [onerror]").count()]
        context.close()
    assert not problems


@pytest.fixture(scope="session")
def varied(tmp_path_factory, home, script):
    """A model of each kind, behind --api-key. Only the scripted ones are loaded at the start."""
    folder = tmp_path_factory.mktemp("console")
    for name, text in [("presets/broken.json", "{"), ("adapters/a.gguf", "")]:
        (folder / name).parent.mkdir()
        (folder / name).write_text(text)
    # Its keys must not be in the store that other servers share.
    for part in ("models", "downloads"):
        (folder / part).symlink_to(home / part)
    config = scripted.config(model='aliases = ["chat"]')
    config += f"""
[models.thinker]
source = "a/sees"
backend = "scripted"
lookup = false
chat_template = {json.dumps(THINKING)}

[models.remote]
source = "script"
backend = "openai"
base_url = "{script.base_url}"

[models.real]
source = "{CHAT_MODEL}"
backend = "llama"
context = 2048
threads = 1
preload = false

[models.embed]
source = "{EMBEDDING_MODEL}"
backend = "llama"
threads = 1
preload = false
"""
    with serving(folder, config, "--api-key", ADMIN) as server:
        adapter = {"lora_name": "tuned", "lora_path": "a.gguf", "model": "script"}
        server.http.post(
            "/v1/load_lora_adapter", json=adapter, headers=bearer(ADMIN)
        ).raise_for_status()
        yield server
