import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

from backends.artifacts.hub import locate
from backends.artifacts.sources import Source
from tests.support import postgres as postgres_server
from tests.support import scripted
from tests.support.accounts import ADMIN, Holder, serving_a_team
from tests.support.server import CHAT_MODEL, EMBEDDING_MODEL, RERANKER, serving


def _has_gpu():
    if not shutil.which("nvidia-smi"):
        return False
    import torch

    return torch.cuda.is_available()


# Tests run side by side, so compute threads must sleep while they wait, and not spin.
os.environ["OMP_WAIT_POLICY"] = "passive"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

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

[models.embed]
source = "{EMBEDDING_MODEL}"
aliases = ["text-embedding-ada-002"]

[models.clipping]
source = "{EMBEDDING_MODEL}"
overflow = "truncate"
token_arrays = "native"

[models.rerank]
source = "{RERANKER}"
preload = false
"""


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="fault tests at full size, and timed")


@pytest.fixture(scope="session")
def full(request):
    return request.config.getoption("--full")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each real server is started by one process only, and each file's fixtures too."""
    for item in items:
        real = "backend" in item.fixturenames and item.callspec.params["backend"]
        item.add_marker(
            pytest.mark.xdist_group(
                real if real and "home" in item.fixturenames else item.path.name
            )
        )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") and "needs the program" in str(report.longrepr):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """Shared, so that each model is converted once."""
    return tmp_path_factory.mktemp("home")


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
    """Real models."""
    folder = tmp_path_factory.mktemp("real")
    with serving(folder, REAL_MODELS, "--backend", backend, home=home) as running:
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
def taught(home, chat_folder, reference_tokenizer):
    """The folder of an adapter named "taught", which continues PROMPT with SECRET."""
    import transformers

    from tests.support import lora

    model = transformers.AutoModelForCausalLM.from_pretrained(chat_folder, dtype="float32")
    # peft records this as the adapter's base.
    model.name_or_path = CHAT_MODEL
    tokens = reference_tokenizer.encode(lora.PROMPT + lora.SECRET)
    options = {
        "layers_to_transform": [26, 27, 28, 29],
        "target_modules": ["q_proj", "k_proj", "down_proj"],
    }
    lora.train(model, home / "adapters" / "taught", tokens, 14, 0.02, **options)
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
