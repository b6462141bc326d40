"""Writes a Qwen3.5-shaped hybrid of about 100M random weights, with another GGUF's vocabulary.

Its replies are noise, but it reads prompts and fills its cache as a real one does.

    python -m benchmarks.random_hybrid SmolLM2-135M-Instruct-Q8_0.gguf hybrid.gguf
"""

import argparse
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, GGUFReader, GGUFWriter, LlamaFileType, quantize

WIDTH, HIDDEN, LAYERS, HEAD = 512, 1792, 16, 128
HEADS, KEY_HEADS, DELTA_HEADS = 4, 2, 6
# Every fourth layer has attention, and the others a Gated DeltaNet.
INTERVAL = 4
INNER = DELTA_HEADS * HEAD
SETTINGS = {
    "context_length": 65536,
    "embedding_length": WIDTH,
    "feed_forward_length": HIDDEN,
    "block_count": LAYERS,
    "full_attention_interval": INTERVAL,
    "attention.head_count": HEADS,
    "attention.head_count_kv": KEY_HEADS,
    "attention.key_length": HEAD,
    "attention.value_length": HEAD,
    "rope.dimension_count": 32,
    "ssm.conv_kernel": 4,
    "ssm.inner_size": INNER,
    "ssm.state_size": HEAD,
    "ssm.time_step_rank": DELTA_HEADS,
    "ssm.group_count": DELTA_HEADS,
}
EVERY_LAYER = {
    "attn_norm.weight": (WIDTH,),
    "post_attention_norm.weight": (WIDTH,),
    "ffn_gate.weight": (HIDDEN, WIDTH),
    "ffn_up.weight": (HIDDEN, WIDTH),
    "ffn_down.weight": (WIDTH, HIDDEN),
}
ATTENTION = {
    "attn_q.weight": (2 * HEADS * HEAD, WIDTH),
    "attn_k.weight": (KEY_HEADS * HEAD, WIDTH),
    "attn_v.weight": (KEY_HEADS * HEAD, WIDTH),
    "attn_output.weight": (WIDTH, HEADS * HEAD),
    "attn_q_norm.weight": (HEAD,),
    "attn_k_norm.weight": (HEAD,),
}
DELTA_NET = {
    "attn_qkv.weight": (3 * INNER, WIDTH),
    "attn_gate.weight": (INNER, WIDTH),
    "ssm_conv1d.weight": (3 * INNER, 4),
    "ssm_dt.bias": (DELTA_HEADS,),
    "ssm_a": (DELTA_HEADS,),
    "ssm_beta.weight": (DELTA_HEADS, WIDTH),
    "ssm_alpha.weight": (DELTA_HEADS, WIDTH),
    "ssm_norm.weight": (HEAD,),
    "ssm_out.weight": (WIDTH, INNER),
}


def write_hybrid(vocabulary: Path, path: Path, template: str | None = None) -> Path:
    writer, fields = GGUFWriter(path, "qwen35"), GGUFReader(vocabulary).fields
    for key, value in SETTINGS.items():
        writer.add_uint32(f"qwen35.{key}", value)
    writer.add_rope_dimension_sections([6, 5, 5, 0])
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_file_type(LlamaFileType.MOSTLY_Q8_0)
    for key, field in fields.items():
        if key.startswith("tokenizer.ggml."):
            writer.add_key_value(key, field.contents(), *field.types)
    writer.add_chat_template(template or fields["tokenizer.chat_template"].contents())
    _add_weights(writer, len(fields["tokenizer.ggml.tokens"].data))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_weights(writer: GGUFWriter, tokens: int) -> None:
    shapes = {"token_embd.weight": (tokens, WIDTH), "output_norm.weight": (WIDTH,)}
    for index in range(LAYERS):
        layer = EVERY_LAYER | (DELTA_NET if (index + 1) % INTERVAL else ATTENTION)
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    random, q8 = np.random.default_rng(0), GGMLQuantizationType.Q8_0
    for name, shape in shapes.items():
        values = random.standard_normal(shape, np.float32) * 0.04 + ("norm" in name)
        if len(shape) == 2 and "conv" not in name:
            writer.add_tensor(name, quantize(values, q8), raw_dtype=q8)
        else:
            writer.add_tensor(name, -np.abs(values) if name.endswith("ssm_a") else values)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vocabulary", type=Path, help="a GGUF file whose tokenizer is taken")
    parser.add_argument("output", type=Path)
    parser.add_argument("--template", type=Path, help="a chat template in place of that file's")
    given = parser.parse_args()
    write_hybrid(given.vocabulary, given.output, given.template and given.template.read_text())
