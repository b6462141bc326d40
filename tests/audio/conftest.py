import json

import pytest

from backends.piper import loader as piper
from tests.support.accounts import ADMIN, Holder
from tests.support.audio import MODELS, SENTENCE, VOICE
from tests.support.server import HEARTHGATE, serving


@pytest.fixture(scope="session")
def steady_voice(home, tmp_path_factory):
    """Without its noise, a voice says a text in the same way each time."""
    original = piper.fetch(piper.Settings(source=VOICE), home)
    (voice := tmp_path_factory.mktemp("voice") / "Steady.onnx").symlink_to(original)
    config = json.loads(original.with_suffix(".onnx.json").read_text())
    config["inference"] |= {"noise_scale": 0, "noise_w": 0}
    voice.with_suffix(".onnx.json").write_text(json.dumps(config))
    return voice


@pytest.fixture(scope="session")
def studio(tmp_path_factory, home, steady_voice):
    """Its store is its own, and its models are converted once."""
    folder = tmp_path_factory.mktemp("studio")
    for part in ("models", "downloads"):
        (folder / part).symlink_to(home / part)
    (folder / "uploads").mkdir()
    config, uploads = MODELS.format(steady=steady_voice), str(folder / "uploads")
    with serving(folder, config, "--api-key", ADMIN, command=HEARTHGATE, TMPDIR=uploads) as server:
        yield server


@pytest.fixture(scope="session")
def owner(studio):
    return Holder(studio, ADMIN)


@pytest.fixture(scope="session")
def sentence(owner):
    """SENTENCE, as a WAV file."""
    fields = {"model": "mouth", "voice": "alloy", "response_format": "wav"}
    return owner.client.audio.speech.create(input=SENTENCE, **fields).content
