"""The planner's estimates, against the resident memory of a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from backends.llamacpp import loader
from backends.spec import ModelSpec
from tests.support import popular
from tests.support.server import CHAT_MODEL, EMBEDDING_MODEL

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(sys.platform != "linux", reason="the figures are those of Linux"),
]

# Few layers with wide heads, so that the cache is most of the memory and is quick to fill.
KINDS = {
    "full": popular.llama(8, 512, 8, 256),
    "window": popular.gemma3(6, 64, 4, 4, 256, 64, window=512),
    "latent": popular.latent(12, 64, 1, 32, 8),
    "hybrid": popular.qwen35(4, 256, 8, 8, 16, 64),
    "recurrent": popular.mamba(3, 256),
}


def measured(home, *, fills=True, **settings):
    settings = json.dumps({"backend": "llama", "threads": 1, "checkpoint_memory": 0} | settings)
    command = [sys.executable, Path(__file__).with_name("filling.py"), settings, home, str(fills)]
    return json.loads(subprocess.check_output(command))


@pytest.mark.parametrize("kind", KINDS)
def test_the_estimate_holds_for_each_kind_of_cache(kind, tmp_path):
    source = str(popular.write_hollow(tmp_path / "a.gguf", KINDS[kind], runs=True))
    sizes = measured(tmp_path, source=source, context=512, cache_tokens=4096, max_running=5)
    assert sizes["planned"] == pytest.approx(sizes["filled"], rel=0.15)


@pytest.mark.parametrize(
    "settings",
    [
        {"source": CHAT_MODEL, "context": 512, "cache_tokens": 512},
        {"source": CHAT_MODEL, "context": 512, "cache_tokens": 512, "backend": "torch"},
        {"source": EMBEDDING_MODEL},
    ],
)
def test_the_estimate_holds_for_real_models(settings, home):
    # A conversion would leave its traces in the process that is measured.
    loader.fetch(ModelSpec(source=settings["source"]), home)
    sizes = measured(home, **settings)
    assert sizes["planned"] == pytest.approx(sizes["filled"], rel=0.15)


def test_weights_that_are_repacked_are_not_held_twice(tmp_path):
    source = str(
        popular.write_hollow(tmp_path / "a.gguf", popular.llama(8, 2048, 16, 4096), runs=True)
    )
    sizes = measured(tmp_path, fills=False, source=source, context=64, max_running=1)
    assert sizes["planned"] == pytest.approx(sizes["loaded"], rel=0.15)


def test_a_large_context_takes_no_memory_until_it_is_used(tmp_path):
    source = str(popular.write_hollow(tmp_path / "a.gguf", KINDS["full"], runs=True))
    short, long = (
        measured(tmp_path, fills=False, source=source, context=size, host_memory="2GB")
        for size in (512, 49_152)
    )
    # Where every page is a huge one, each of the cache's 16 tensors starts with 2 MB.
    assert long["loaded"] - short["loaded"] < 50e6 < 1e9 < long["planned"] - short["planned"]
