"""Models of real shapes with random weights, which run exactly as fast as trained ones."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers

from backends.base import ModelInfo, Vocabulary
from backends.engine.generation import GenerationEngine
from backends.pytorch.devices import free_device_bytes
from backends.pytorch.preparation import choose_path, prepare
from backends.pytorch.runtime import Limits, TorchRuntime, bytes_per_token

CONTEXT = 1024

_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "tie_word_embeddings"),
)
# Llama 3.2 1B and Llama 3.1 8B. The tiny one is for trying the command out.
SHAPES = {
    "1B": (128256, 2048, 8192, 16, 32, 8, True),
    "8B": (128256, 4096, 14336, 32, 32, 8, False),
    "tiny": (512, 64, 128, 2, 4, 2, True),
}


def random_model(shape: str, device: torch.device) -> Any:
    fields: dict[str, Any] = dict(zip(_FIELDS, SHAPES[shape], strict=True))
    config = transformers.LlamaConfig(**fields, eos_token_id=None, max_position_embeddings=CONTEXT)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    models: Any = transformers.AutoModelForCausalLM
    with device:
        return models.from_config(config, dtype=dtype).eval().requires_grad_(False)


class _Numbers:
    """A tokenizer that spells each token as its id."""

    end_tokens: frozenset[int] = frozenset()
    hidden_tokens: frozenset[int] = frozenset()
    adds_space = False

    def __init__(self, size: int) -> None:
        self.vocabulary = Vocabulary(size, longest_token=8)

    def encode(self, text: str, add_special: bool) -> list[int]:
        return list(map(int, text.split()))

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self.piece, tokens)).decode()

    def piece(self, token: int) -> bytes:
        return b"%d " % token


def engine_for(model: Any, streams: int) -> tuple[GenerationEngine, str]:
    """The engine and the attention path that it took. `model` is of no other use afterwards."""
    model.set_attn_implementation("eager")
    layers = prepare(model, CONTEXT)
    cache_tokens = streams * CONTEXT
    if free := free_device_bytes(model.device):
        cache_tokens = min(cache_tokens, int(0.8 * free) // bytes_per_token(layers, model.dtype))
    runtime = TorchRuntime(model, layers, Limits(CONTEXT, cache_tokens, streams, 2048))
    if model.device.type == "cuda":
        choose_path(runtime, model, 200)
    tokenizer = _Numbers(model.config.vocab_size)
    description = ("generate", "torch", "llama", 0, 0, "", str(model.device))
    info = ModelInfo(*description, CONTEXT, streams, tokenizer.vocabulary)  # type: ignore[arg-type]
    return GenerationEngine(info, runtime, tokenizer), runtime.path
