"""Speaking to the playground and listening to it, with real models, in Chromium."""

import json
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.audio.conftest import steady_voice  # noqa: F401
from tests.support import scripted
from tests.support.audio import SENTENCE, WHISPER, words
from tests.support.console import go_to, last_reply, press, send, setups
from tests.support.scripted import say
from tests.support.server import serving, wait_for

pytestmark = pytest.mark.heavy

# Keeps each sound that is played, and records beside the page to tell how much it has heard.
SPY = """() => {
    Object.assign(window, { played: [], heard: 0 });
    const play = Audio.prototype.play;
    Audio.prototype.play = function () {
        played.push(this);
        this.playbackRate = 8;
        return play.call(this);
    };
    const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
    navigator.mediaDevices.getUserMedia = async (wanted) => {
        const beside = new MediaRecorder((window.microphone = await open(wanted)));
        beside.ondataavailable = ({ data }) => (window.heard += data.size > 0);
        beside.start(200);
        return microphone;
    };
}"""


@pytest.fixture(scope="module")
def talker(tmp_path_factory, home, steady_voice):  # noqa: F811
    config = scripted.config()
    for name, source in {"ear": WHISPER, "mouth": steady_voice}.items():
        config += f'[models.{name}]\nsource = "{source}"\nthreads = 1\n'
    folder = tmp_path_factory.mktemp("talker")
    for part in ("models", "downloads"):
        (folder / part).symlink_to(home / part)
    with serving(folder, config) as server:
        yield server


def test_a_reply_is_read_aloud_and_a_recording_of_it_becomes_the_draft(talker, visit):
    page = visit(talker, "playground")
    page.evaluate(SPY)
    expect(page.locator("#chat-settings [name=model] option")).to_have_text(["script"])
    send(page, say(SENTENCE))
    press(last_reply(page), "Listen")
    wait_for(lambda: page.evaluate("() => played[0]?.ended"))
    expect(page.get_by_role("button", name="Listen", exact=True)).to_be_visible()
    assert 2 < page.evaluate("() => played[0].duration") < 8

    sound = talker.client.audio.speech.create(model="mouth", voice="alloy", input=SENTENCE).content
    (message := page.get_by_label("Message")).fill("Typed.")
    page.set_input_files("#files", {"name": "a.mp3", "mimeType": "audio/mpeg", "buffer": sound})
    expect(message).not_to_have_value("Typed.")
    assert words(message.input_value()) == words(f"Typed. {SENTENCE}")

    go_to(page, "Requests")
    expect(page.locator(".request").first).to_contain_text("s heard")
    expect(page.locator(".request").nth(1)).to_contain_text(f"{len(SENTENCE)} characters spoken")
    go_to(page, "Usage")
    mouth = page.locator("#by-model tr", has_text="mouth")
    expect(mouth.locator("td").last).to_have_text(str(2 * len(SENTENCE)))


def test_the_microphones_recording_is_taken_and_the_microphone_let_go(talker, visit):
    page = visit(talker, "playground")
    page.evaluate(SPY)
    press(page, "Speak")
    wait_for(lambda: page.evaluate("() => heard > 5"))
    with page.expect_response("**/audio/transcriptions") as sent:
        press(page, "Speak")
    assert sent.value.json()["usage"]["seconds"] >= 1
    assert not page.evaluate("() => microphone.active")


@pytest.mark.parametrize("client", ["curl", "OpenAI for Python"])
def test_the_settings_for_speech_run_as_they_stand(talker, tmp_path, client):
    if not shutil.which("curl"):
        pytest.skip("needs the program curl")
    code = "\n".join(setups(talker, model=model)[client]["code"] for model in ("mouth", "ear"))
    program = "sh" if client == "curl" else sys.executable
    printed = subprocess.check_output([program, "-c", code], cwd=tmp_path, text=True)
    assert words(json.loads(printed)["text"] if client == "curl" else printed)
