"""Small runtimes of every kind, each made in a given folder."""

from functools import partial

from backends.llamacpp.model import GGUFModel
from backends.llamacpp.runtime import LlamaRuntime
from backends.spec import ModelSpec
from tests.support import tiny
from tests.support.scripted import ScriptedRuntime
from tests.support.tiny_gguf import GGUF_KINDS, write_gguf
from tests.support.torch_models import CAPACITY, model_of, runtime_of


def llama_runtime(kind, folder, capacity=CAPACITY, **settings):
    model = GGUFModel(write_gguf(folder / "tiny.gguf", kind, context=max(512, capacity)))
    # At this size, threads would do little but wait for each other.
    settings = {"max_running": 4, "batch_tokens": 64, "threads": 1} | settings
    spec = ModelSpec(source="tiny", cache_tokens=capacity, **settings)
    return LlamaRuntime(model, spec, capacity)


def torch_runtime(name, folder):
    """The windows' pool is as large as can be, since the suite fills several slots."""
    return runtime_of(model_of(name), windows=CAPACITY)


RUNTIMES = {
    "scripted": lambda _: ScriptedRuntime(CAPACITY),
    **{f"llama-{kind}": partial(llama_runtime, kind) for kind in GGUF_KINDS},
    "torch-full": lambda _: runtime_of(tiny.random_model("qwen3", head_dim=16)),
    "torch-window": lambda _: runtime_of(
        tiny.random_model("gemma2", head_dim=16, sliding_window=8)
    ),
}
