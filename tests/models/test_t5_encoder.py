"""A GGUF file of T5's encoder, as llama.cpp's converter writes one."""

import numpy as np
from gguf import GGUFWriter

from backends.base import Embed
from backends.llamacpp import loader
from backends.spec import ModelSpec
from tests.support.driving import run
from tests.support.tiny_gguf import _write_vocabulary


def write_t5_encoder(path):
    writer = GGUFWriter(path, "t5encoder")
    writer.add_context_length(64)
    writer.add_embedding_length(64)
    writer.add_feed_forward_length(64)
    writer.add_block_count(1)
    writer.add_head_count(4)
    writer.add_relative_attn_buckets_count(32)
    writer.add_layer_norm_rms_eps(1e-6)
    layer = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_o", "ffn_up", "ffn_down"], (64, 64))
    layer |= {"attn_norm": (64,), "ffn_norm": (64,), "attn_rel_b": (32, 4)}
    shapes = {f"enc.blk.0.{name}": shape for name, shape in layer.items()}
    shapes |= {"token_embd": (_write_vocabulary(writer), 64), "enc.output_norm": (64,)}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.3, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_the_first_token_sees_the_later_ones_of_its_own_input(tmp_path):
    path = write_t5_encoder(tmp_path / "t5.gguf")
    engine = loader.load(ModelSpec(source=str(path), pooling="cls", threads=1), tmp_path)
    vectors = run(engine, Embed([[9, 10, 11], [9, 20, 21], [9, 10, 11]]))[0].vectors
    first, other, again = (np.frombuffer(each, "<f4") for each in vectors)
    assert first @ other < 0.99 < 0.9999 < first @ again
