"""Tiny models with draft heads: random ones as GGUF files, and a Qwen3.5 that is trained."""

import numpy as np
from gguf import GGUFWriter

from tests.support import popular
from tests.support.tiny_gguf import _ATTENTION, _FEED_FORWARD, GGUF_KINDS, _write_vocabulary


def _norms(*names, width=64):
    return popular._norms(width, *names)


_NEXTN = {"nextn.eh_proj.weight": (64, 128), "nextn.enorm.weight": (64,)}
_NEXTN |= {"nextn.hnorm.weight": (64,)}
_HEADS = GGUF_KINDS["full"][1]


def _qwen(is_mixture):
    _, numbers, layers = GGUF_KINDS["delta-hybrid"]
    if is_mixture:
        more, experts = popular._mixture(64, 32, 4, 2)
        experts |= popular._feed_forward(64, 32, suffix="_shexp")
        experts["ffn_gate_inp_shexp.weight"] = (64,)
        numbers = numbers | more | {"expert_shared_feed_forward_length": 32}
        layers = [{k: v for k, v in each.items() if k not in _FEED_FORWARD} for each in layers]
        layers = [each | experts for each in layers]
    return numbers, layers


def _glm():
    numbers, layer = popular._mixture(64, 32, 4, 2)
    layer |= _ATTENTION | popular._feed_forward(64, 32, suffix="_shexp")
    layer |= _norms("post_attention") | {"exp_probs_b.bias": (4,)}
    return _HEADS | numbers | {"expert_shared_count": 1}, [layer] * 2


def _latent():
    design = popular.latent(2, 64, 1, 32, 4)
    return design.numbers, design.pattern * 2


_WITH_HEADS = {
    "qwen35": _qwen(False),
    "qwen35moe": _qwen(True),
    "glm4moe": _glm(),
    "deepseek2": _latent(),
}
_GEMMA = _HEADS | {"attention.sliding_window": 16}
_GEMMA |= {f"attention.{part}_length{k}": 16 for part in ("key", "value") for k in ("", "_swa")}
_GEMMA |= {"attention.sliding_window_pattern": [True, False]}
_GEMMA_LAYER = _ATTENTION | _FEED_FORWARD | _norms("post_attention", "post_ffw")
ARCHITECTURES = [*_WITH_HEADS, "gemma4"]


def write_with_head(folder, architecture, *, apart=False):
    """The model's path. Its head is in a file beside it if `apart`, as Gemma's always is."""
    path, beside = folder / "tiny-F32.gguf", folder / "mtp-tiny-F32.gguf"
    if architecture == "gemma4":
        numbers = _GEMMA | {"embedding_length_per_layer_input": 0}
        _write(path, "gemma4", numbers, [_GEMMA_LAYER] * 2, {"rope_freqs.weight": (8,)})
        _write_assistant(beside)
        return path
    numbers, layers = _WITH_HEADS[architecture]
    numbers, head = numbers | {"nextn_predict_layers": 1}, layers[-1] | _NEXTN
    _write(path, architecture, numbers, [*layers, None if apart else head])
    if apart:
        _write(beside, architecture, numbers, [None] * len(layers) + [head])
    return path


def _write_assistant(path):
    numbers = _GEMMA | {"embedding_length": 32, "embedding_length_out": 64}
    layer = {"attn_q.weight": (64, 32), "attn_output.weight": (32, 64)}
    layer |= popular._feed_forward(32, 96) | {"layer_output_scale.weight": (1,)}
    layer |= _norms("ffn", "post_attention", "post_ffw", width=32) | _norms("attn_q", width=16)
    others = {"nextn.pre_projection.weight": (32, 128), "nextn.post_projection.weight": (64, 32)}
    others["rope_freqs.weight"] = (8,)
    _write(path, "gemma4-assistant", numbers | {"nextn_predict_layers": 2}, [layer] * 2, others)


def _write(path, architecture, numbers, layers, others=()):
    """A layer that is None is left out of the file."""
    writer = GGUFWriter(path, architecture)
    numbers = {"context_length": 512, "embedding_length": 64, "block_count": len(layers)} | numbers
    for key, value in numbers.items():
        add = writer.add_array if isinstance(value, list) else writer.add_uint32
        add(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    width = numbers["embedding_length"]
    shapes = {"token_embd.weight": (_write_vocabulary(writer), width), **dict(others)}
    shapes |= _norms("output", width=width)
    if architecture != "gemma4-assistant":
        shapes["output.weight"] = shapes["token_embd.weight"]
    for at, layer in enumerate(layers):
        own = layer | _norms("attn", width=width) if layer else {}
        shapes |= {f"blk.{at}.{name}": shape for name, shape in own.items()}
    for name, shape in shapes.items():
        # By name, so that a tensor is the same whichever file it is in.
        random = np.random.default_rng(list(name.encode()))
        is_factor = any(word in name for word in ("norm", "freqs", "scale"))
        values = random.normal(float(is_factor), 0.2, shape).astype(np.float32)
        writer.add_tensor(name, -np.abs(values) if name.endswith("ssm_a") else values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def train_qwen(folder, texts, steps=200):
    """A checkpoint that knows `texts` by heart, with a head that Qwen's own names describe."""
    import torch
    from safetensors.torch import save_file
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    from tests.support import tiny

    rope = {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    sizes = {f"linear_{part}_head_dim": 16 for part in ("key", "value")}
    sizes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 16}
    model = tiny.random_model(
        "qwen3_5_text",
        layer_types=["linear_attention", "full_attention"],
        full_attention_interval=2,
        rope_parameters=rope | {"rope_theta": 1e4},
        mtp_num_hidden_layers=1,
        architectures=["Qwen3_5ForCausalLM"],
        **sizes,
    )
    head = torch.nn.Module()
    head.fc = torch.nn.Linear(128, 64, bias=False)
    head.layers = torch.nn.ModuleList([qwen.Qwen3_5DecoderLayer(model.config, 1)])
    for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        setattr(head, name, qwen.Qwen3_5RMSNorm(64))

    def guess(states, tokens):
        embedded = head.pre_fc_norm_embedding(model.model.embed_tokens(tokens))
        joined = head.fc(torch.cat([embedded, head.pre_fc_norm_hidden(states)], -1))
        count = tokens.shape[1]
        rotation = model.model.rotary_emb(joined, torch.arange(count).expand(3, len(tokens), -1))
        mask = torch.full((count, count), -torch.inf).triu(1)[None, None]
        return head.norm(head.layers[0](joined, rotation, mask))

    texts = torch.tensor(texts)
    optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], 0.01)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.02, steps)
    for _ in range(steps):
        states = model.model(texts[:, :-1], use_cache=False).last_hidden_state
        first = guess(states[:, :-1], texts[:, 1:-1])
        # The head also learns to go on from its own state.
        own = torch.cat([states[:, :1], first[:, :-1]], 1)
        is_own = torch.rand(*own.shape[:2], 1) < 0.5
        second = guess(torch.where(is_own, own, states[:, :-1]), texts[:, 1:-1])
        sum(
            torch.nn.functional.cross_entropy(model.lm_head(each).mT, texts[:, -each.shape[1] :])
            for each in (states, first, second)
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.config.save_pretrained(folder)
    weights = model.state_dict() | {f"mtp.{k}": v for k, v in head.state_dict().items()}
    save_file(weights, folder / "model.safetensors")
    tiny.save_tokenizer(folder, "qwen2")
