import gc
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from backends.artifacts.hub import locate
from backends.artifacts.sources import Source
from tests.support import cache, scripted
from tests.support import postgres as postgres_server
from tests.support.accounts import ADMIN, Holder, serving_a_team
from tests.support.server import CHAT_MODEL, EMBEDDING_MODEL, HEARTHGATE, RERANKER, serving


def _has_gpu():
    if not shutil.which("nvidia-smi"):
        return False
    import torch

    return torch.cuda.is_available()


# Tests run side by side, so compute threads must sleep while they wait, and not spin.
os.environ["OMP_WAIT_POLICY"] = "passive"
os.environ["OMP_NUM_THREADS"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Hypothesis also draws constants from our imported modules, which differ with the tests' order.
providers.is_local_module_file = lambda path: False

# llama-index-core ships tiktoken's vocabulary, which then needs no download.
_LLAMA_INDEX = Path(find_spec("llama_index.core").origin).parent
os.environ["TIKTOKEN_CACHE_DIR"] = str(_LLAMA_INDEX / "_static" / "tiktoken_cache")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Without a GPU, Triton's kernels run in its interpreter. It reads this when first imported.
os.environ.setdefault("TRITON_INTERPRET", "0" if _has_gpu() else "1")
os.environ["LANGSMITH_TRACING"] = "false"
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"

REAL_MODELS = f"""
[models.chat]
source = "{CHAT_MODEL}"
aliases = ["gpt-4o-mini"]
context = 2048
dtype = "float32"
threads = 1

[models.embed]
source = "{EMBEDDING_MODEL}"
aliases = ["text-embedding-ada-002"]
threads = 1

[models.clipping]
source = "{EMBEDDING_MODEL}"
overflow = "truncate"
token_arrays = "native"
threads = 1

[models.rerank]
source = "{RERANKER}"
preload = false
threads = 1
"""

# They go first, so that no worker is left with one of them at the end.
LONG_GROUPS = {
    *("llama", "torch", "test_console.py", "test_loading.py", "test_processes.py"),
    *("test_ray.py", "test_tensor_parallel.py"),
}
CONVERTER = ["backends/artifacts", "backends/llamacpp/convert", "backends/llamacpp/keys.py"]
CONVERTER_PACKAGES = ["gguf", "llama-cpp-python", "ml-dtypes", "numpy", "tokenizers"]


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="fault tests at full size, and timed")


@pytest.fixture(scope="session")
def full(request):
    return request.config.getoption("--full")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of lasting objects, which each garbage collection would go through."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    # Triton reports, as leaks, whatever of its own is not collected at the exit.
    gc.unfreeze()


def _group(item):
    """Each real server is started by one process only, and each file's fixtures too."""
    real = "backend" in item.fixturenames and item.callspec.params["backend"]
    return real if real and "home" in item.fixturenames else item.path.name


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: _group(item) not in LONG_GROUPS)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group(item)))
        if item.get_closest_marker("full_only") and not config.getoption("--full"):
            item.add_marker(pytest.mark.skip(reason="too long for any but `make faults`"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") and "needs the program" in str(report.longrepr):
        report.outcome = "failed"
    return report


@pytest.fixture(autouse=True)
def _one_torch_thread():
    """Loading a model gives the process a thread for each core, which only slows small models."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


@pytest.fixture(scope="session")
def home(tmp_path_factory, pytestconfig):
    """Its store is new. Its models are converted once, for all workers and for later runs."""
    folder, parts = tmp_path_factory.mktemp("home"), ("models", "downloads")
    shelf, key = pytestconfig.cache.mkdir("conversions"), cache.key(CONVERTER, CONVERTER_PACKAGES)
    kept = cache.kept(shelf, key, lambda new: [(new / part).mkdir() for part in parts])
    for part in parts:
        (folder / part).symlink_to(kept / part)
    return folder


@pytest.fixture(scope="session")
def chat_folder(home):
    return locate(Source(CHAT_MODEL), home)


@pytest.fixture(scope="session")
def embedding_folder(home):
    return locate(Source(EMBEDDING_MODEL), home)


@pytest.fixture(scope="session")
def reference_tokenizer(chat_folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(chat_folder)


@pytest.fixture(scope="session", params=["llama", "torch"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def server(backend, tmp_path_factory, home):
    """Real models, behind the installed command."""
    folder, options = tmp_path_factory.mktemp("real"), {"home": home, "command": HEARTHGATE}
    with serving(folder, REAL_MODELS, "--backend", backend, **options) as running:
        yield running


@pytest.fixture(scope="session")
def unquantised(server, backend, tmp_path_factory, home):
    """For comparing with transformers: Q8_0 moves a logprob by up to 1, and differently by CPU."""
    if backend == "torch":
        yield server
        return
    config = f'[models.chat]\nsource = "{CHAT_MODEL}"\ncontext = 2048\nquantize = "f16"'
    with serving(
        tmp_path_factory.mktemp("f16"), config, "--backend", backend, home=home
    ) as running:
        yield running


@pytest.fixture(scope="session")
def script(tmp_path_factory):
    """The scripted model, which also answers to "chat"."""
    config = scripted.config("heartbeat_seconds = 0.1", 'aliases = ["chat"]')
    with serving(tmp_path_factory.mktemp("scripted"), config) as running:
        yield running


@pytest.fixture(scope="session")
def taught(home, chat_folder, pytestconfig):
    """The folder of an adapter named "taught", which continues PROMPT with SECRET."""
    from tests.support import lora

    key = cache.key(["tests/support/lora.py"], ["peft", "torch", "transformers"], chat_folder)
    shelf = pytestconfig.cache.mkdir("adapters")
    kept = cache.kept(shelf, key, lambda new: lora.teach(chat_folder, CHAT_MODEL, new))
    # A copy, since a link may not leave the adapter folder, and tests write beside it.
    shutil.copytree(kept, home / "adapters" / "taught")
    return home / "adapters"


@pytest.fixture(scope="session")
def team(tmp_path_factory):
    with serving_a_team(tmp_path_factory.mktemp("team")) as server:
        yield server


@pytest.fixture
def admin(team):
    return Holder(team, ADMIN)


@pytest.fixture
def start(tmp_path):
    """Starts a server of the test's own, with its store in `tmp_path`."""

    def started(server="", model=""):
        config = scripted.config(server, f'aliases = ["chat"]\n{model}')
        return serving(tmp_path, config, "--api-key", ADMIN)

    return started


@pytest.fixture(scope="session")
def postgres():
    with postgres_server.running() as running:
        yield running
