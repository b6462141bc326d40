"""Models of real shapes with random weights, which run exactly as fast as trained ones."""

from collections.abc import Sequence
from itertools import islice, product
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from backends.base import ModelInfo, Vocabulary
from backends.engine.generation import GenerationEngine
from backends.pytorch.devices import free_device_bytes
from backends.pytorch.overlap import OverlappingRuntime
from backends.pytorch.preparation import choose_path, prepare
from backends.pytorch.quantized.layers import QuantizedLinear
from backends.pytorch.quantized.matrix import Matrix, pack_nibbles
from backends.pytorch.quantized.schemes import group_at_load, is_rounded_at_load
from backends.pytorch.runtime import Limits, bytes_per_token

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
    kind: Any = transformers.AutoModelForCausalLM
    with device:
        return kind.from_config(config, dtype=dtype).eval().requires_grad_(False)


def quantize_randomly(model: Any, kind: str) -> None:
    """Leaves what `quantize` would, "fp8" or "int4", but needs no library to round with."""
    for name, module in list(model.named_modules()):
        if type(module) is torch.nn.Linear and is_rounded_at_load(name, module.weight.shape):
            matrix = _random_matrix(module.weight, kind)
            model.set_submodule(name, QuantizedLinear(matrix, None, model.dtype))


def _random_matrix(like: torch.Tensor, kind: str) -> Matrix:
    """Its numbers have the spread of the dense ones, and no mean."""
    outputs, inputs = like.shape
    group = group_at_load(kind, inputs)
    scales = torch.full((outputs, inputs // group), float(like.std()), device=like.device)
    if kind == "fp8":
        codes = (64 * torch.randn_like(like)).clamp_(-448, 448).to(torch.float8_e4m3fn)
        return Matrix("fp8", codes, scales / 64, group, rounds_inputs=True)
    codes = (3 * torch.randn_like(like)).round_().clamp_(-7, 7) + 8
    zeros = torch.full_like(scales, 8, dtype=torch.int8)
    return Matrix("int4", pack_nibbles(codes), (scales / 3).bfloat16(), group, zeros)


def save_random_model(shape: str, device: torch.device, folder: Path) -> None:
    """With a tokenizer whose tokens are bytes, pairs of them and then triples."""
    model, end = random_model(shape, device), "<|end|>"
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    pairs = list(product(letters, letters))
    triples = ((first + second, third) for first, second in pairs for third in letters)
    count = model.config.vocab_size - len(letters) - 1
    merges = [*pairs[:count], *islice(triples, max(0, count - len(pairs)))]
    pieces = [*letters, *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    wrapper: Any = transformers.PreTrainedTokenizerFast
    wrapper(tokenizer_object=tokenizer, eos_token=end).save_pretrained(folder)
    model.config.bos_token_id = model.config.eos_token_id = len(pieces)
    model.save_pretrained(folder)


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
    runtime = OverlappingRuntime(model, layers, Limits(CONTEXT, cache_tokens, streams, 2048))
    if model.device.type == "cuda":
        choose_path(runtime, model, 200)
        runtime.speed_up()
    tokenizer = _Numbers(model.config.vocab_size)
    description = ("generate", "torch", "llama", 0, 0, "", str(model.device))
    info = ModelInfo(*description, CONTEXT, streams, tokenizer.vocabulary)  # type: ignore[arg-type]
    return GenerationEngine(
        info, runtime, tokenizer
    ), runtime.path + ", overlapped" * runtime.overlaps
