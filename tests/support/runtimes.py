"""Small runtimes of every kind, each made in a given folder."""

from functools import partial

from backends.llamacpp.model import GGUFModel
from backends.llamacpp.runtime import LlamaRuntime
from backends.spec import ModelSpec
from tests.support.scripted import ScriptedRuntime
from tests.support.tiny import GGUF_KINDS, write_gguf

CAPACITY = 256
SETTINGS = {"cache_tokens": CAPACITY, "max_running": 4, "batch_tokens": 64}


def _llama(kind, folder):
    model = GGUFModel(write_gguf(folder / "tiny.gguf", kind))
    return LlamaRuntime(model, ModelSpec(source="tiny", **SETTINGS), CAPACITY)


RUNTIMES = {"scripted": lambda _: ScriptedRuntime(CAPACITY)}
RUNTIMES |= {f"llama-{kind}": partial(_llama, kind) for kind in GGUF_KINDS}
