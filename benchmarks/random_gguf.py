"""GGUF files of random blocks. Their replies are noise, but they cost what real ones do."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFReader, GGUFWriter

from benchmarks.random_blocks import random_rows

WIDTH, HEADS = 2048, 32
# Rows repeat after this many, which makes a file quick to write and no quicker to multiply.
_DISTINCT_ROWS = 256


@dataclass(frozen=True)
class Design:
    architecture: str
    layers: int
    head_size: int
    shared_heads: int
    hidden: int
    experts: int = 0
    experts_used: int = 0

    def shapes(self, tokens: int) -> dict[str, tuple[int, ...]]:
        queries, keys = HEADS * self.head_size, self.shared_heads * self.head_size
        layer: dict[str, tuple[int, ...]] = {
            **dict.fromkeys(("attn_norm", "ffn_norm"), (WIDTH,)),
            **dict.fromkeys(("attn_k", "attn_v"), (keys, WIDTH)),
            "attn_q": (queries, WIDTH),
            "attn_output": (WIDTH, queries),
        }
        up, down = (self.hidden, WIDTH), (WIDTH, self.hidden)
        for name, shape in {"ffn_gate": up, "ffn_up": up, "ffn_down": down}.items():
            layer |= {f"{name}_exps": (self.experts, *shape)} if self.experts else {name: shape}
        if self.experts:
            layer |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (self.head_size,))
            layer["ffn_gate_inp"] = (self.experts, WIDTH)
        layers = {f"blk.{at}.{name}": layer[name] for at in range(self.layers) for name in layer}
        return {"token_embd": (tokens, WIDTH), "output_norm": (WIDTH,), **layers}


SMOLLM2 = Design("llama", 24, 64, 32, 8192)
# Six of Qwen3-30B-A3B's 48 layers.
MIXTURE = Design("qwen3moe", 6, 128, 4, 768, 128, 8)


def write_random(path: Path, design: Design, kind: Type, vocabulary: Path) -> None:
    """Every matrix but a router is of one type. The tokenizer is that of the file `vocabulary`."""
    writer, fields = GGUFWriter(path, design.architecture), GGUFReader(vocabulary).fields
    _add_settings(writer, design)
    for key, field in fields.items():
        if key.startswith(("tokenizer.ggml.", "tokenizer.chat_template")):
            writer.add_key_value(key, field.contents(), *field.types)
    random = np.random.default_rng(0)
    for name, shape in design.shapes(len(fields["tokenizer.ggml.tokens"].data)).items():
        if "norm" in name:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        elif "gate_inp" in name:
            writer.add_tensor(f"{name}.weight", random.standard_normal(shape, np.float32) / 50)
        else:
            # Large embeddings keep tokens unlike each other, so that they choose unlike experts.
            is_input = name == "token_embd"
            count, size = (shape[0], 0.05) if is_input else (_DISTINCT_ROWS, 0.002)
            rows = random_rows(kind, count, shape[-1], random, size)
            blocks = np.resize(rows, (*shape[:-1], rows.shape[1]))
            writer.add_tensor(f"{name}.weight", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_settings(writer: GGUFWriter, design: Design) -> None:
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(design.layers)
    writer.add_feed_forward_length(design.hidden)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(design.shared_heads)
    writer.add_key_length(design.head_size)
    writer.add_value_length(design.head_size)
    writer.add_layer_norm_rms_eps(1e-5)
    if design.experts:
        writer.add_expert_count(design.experts)
        writer.add_expert_used_count(design.experts_used)
        writer.add_expert_feed_forward_length(design.hidden)
