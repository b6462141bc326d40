"""Tiny random models, for the architectures that have no small real one."""

import copy
import json

import numpy as np
import torch
import transformers
from gguf import GGUFWriter, TokenType
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.support.scripted import TEMPLATE

CORPUS = [
    "The quick brown fox jumps over the lazy dog, and then it's 12345 o'clock.",
    "def main():\n    return [x * 2 for x in range(10)]  # naïve café",
    "Hello, world! Hello again; the world is wide and the weather is warm.",
]
SAMPLES = [*CORPUS, "  two spaces\n\n\ttab 🦔 中文 ", "HelloWorld 1234567 I'LL", "a"]
SPECIALS = ["<unk>", "<s>", "<|im_end|>", "<|im_start|>"]

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS = {"llama3": _WORDS + r"\p{N}{1,3}" + _REST, "qwen2": _WORDS + r"\p{N}" + _REST}

SHAPE = {
    "vocab_size": 448,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    # Large enough for attention to be sharp, so that a wrong position or mask shows.
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def _byte_level(pattern):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=340, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def _sentencepiece():
    """As Mistral's: byte fallback, and a space before the first text only."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=120, show_progress=False))
    model = json.loads(trained.to_str())["model"]
    pieces = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    merges = list(map(tuple, model["merges"]))
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def save_tokenizer(folder, kind):
    tokenizer = _sentencepiece() if kind == "sentencepiece" else _byte_level(PATTERNS[kind])
    template = TEMPLATE
    if kind != "qwen2":
        template = "{{ bos_token }}" + template
        tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 1)]
        )
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="<|im_end|>",
        chat_template=template,
    )
    wrapped.save_pretrained(folder)
    return wrapped


def save_model(folder, model_type, tokenizer="qwen2", dtype=torch.float32, **config):
    """Returns the model, in float32, and its tokenizer."""
    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(model_type, **SHAPE | config)
    model = transformers.AutoModelForCausalLM.from_config(settings, attn_implementation="eager")
    with torch.no_grad():
        # Norms start at one and biases at zero, which would hide a mix-up among them.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
            parameter.copy_(parameter.to(dtype))
    copy.deepcopy(model).to(dtype).save_pretrained(folder, max_shard_size="200KB")
    return model.eval(), save_tokenizer(folder, tokenizer)


def save_embedder(folder, model_type, pooling, normalize):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    base = folder.with_name("base")
    config = transformers.AutoConfig.for_model(model_type, **SHAPE)
    transformers.AutoModel.from_config(config).save_pretrained(base)
    tokenizer = save_tokenizer(base, "llama3")
    tokenizer.pad_token, tokenizer.chat_template = "<unk>", None
    (base / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(base)
    stack = [modules.Transformer(str(base), max_seq_length=100), modules.Pooling(64, pooling)]
    model = SentenceTransformer(modules=stack + [modules.Normalize()] * normalize, device="cpu")
    model.save(str(folder), create_model_card=False)
    return model


def reference_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


_ATTENTION = {
    "attn_q.weight": (64, 64),
    "attn_k.weight": (32, 64),
    "attn_v.weight": (32, 64),
    "attn_output.weight": (64, 64),
    "attn_q_norm.weight": (16,),
    "attn_k_norm.weight": (16,),
}
_FEED_FORWARD = {
    "ffn_norm.weight": (64,),
    "ffn_gate.weight": (96, 64),
    "ffn_up.weight": (96, 64),
    "ffn_down.weight": (64, 96),
}
_MAMBA = {
    "ssm_in.weight": (256, 64),
    "ssm_conv1d.weight": (128, 4),
    "ssm_conv1d.bias": (128,),
    "ssm_x.weight": (36, 128),
    "ssm_dt.weight": (128, 4),
    "ssm_dt.bias": (128,),
    "ssm_a": (128, 16),
    "ssm_d": (128,),
    "ssm_out.weight": (64, 128),
}
_SHORT_CONVOLUTION = {
    "shortconv.conv.weight": (64, 3),
    "shortconv.in_proj.weight": (192, 64),
    "shortconv.out_proj.weight": (64, 64),
}
_GEMMA = (
    _ATTENTION
    | _FEED_FORWARD
    | {"post_attention_norm.weight": (64,), "post_ffw_norm.weight": (64,)}
)
_HEADS = {"attention.head_count": 4, "attention.head_count_kv": 2, "feed_forward_length": 96}
# For each kind of cache: the architecture, its hyperparameters and its layers.
GGUF_KINDS = {
    "full": ("qwen3", _HEADS, [_ATTENTION | _FEED_FORWARD] * 2),
    "window": ("gemma3", _HEADS | {"attention.sliding_window": 8}, [_GEMMA] * 6),
    "recurrent": (
        "mamba",
        {
            "ssm.conv_kernel": 4,
            "ssm.inner_size": 128,
            "ssm.state_size": 16,
            "ssm.time_step_rank": 4,
        },
        [_MAMBA] * 2,
    ),
    "hybrid": (
        "lfm2",
        _HEADS | {"attention.head_count_kv": [0, 2], "shortconv.l_cache": 3},
        [_SHORT_CONVOLUTION | _FEED_FORWARD, _ATTENTION | _FEED_FORWARD],
    ),
}
GGUF_CONTROL = ["<unk>", "<s>", "<|im_end|>", "<|im_start|>"]
GGUF_CONTROL += ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


def write_gguf(path, kind="full", split_tensors=0, template=TEMPLATE):
    """A GGUF file as another converter would write it: no tokenizer but libllama's."""
    architecture, numbers, layers = GGUF_KINDS[kind]
    writer = GGUFWriter(path, architecture, split_max_tensors=split_tensors)
    common = {"context_length": 512, "embedding_length": 64, "block_count": len(layers)}
    for key, value in (common | numbers).items():
        add = writer.add_array if isinstance(value, list) else writer.add_uint32
        add(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_float32("general.sampling.temp", 0.5)
    if template:
        writer.add_chat_template(template)
    final_norm = "token_embd_norm.weight" if architecture == "lfm2" else "output_norm.weight"
    size = _write_vocabulary(writer)
    shapes = {"token_embd.weight": (size, 64), "output.weight": (size, 64), final_norm: (64,)}
    for index, layer in enumerate(layers):
        shapes |= {f"blk.{index}.{k}": v for k, v in (layer | {"attn_norm.weight": (64,)}).items()}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = random.normal(1 if "norm" in name else 0, 0.2, shape).astype(np.float32)
        writer.add_tensor(name, -np.abs(values) if name.endswith("ssm_a") else values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _write_vocabulary(writer):
    words = ["▁", *"abcdefghijklmnopqrstuvwxyz", "▁a", "he", "▁t", "▁the"]
    types = [TokenType.UNKNOWN] + [TokenType.CONTROL] * (len(GGUF_CONTROL) - 1)
    types += [TokenType.BYTE] * 256 + [TokenType.NORMAL] * len(words)
    tokens = [*GGUF_CONTROL, *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types(list(map(int, types)))
    writer.add_token_scores([-float(index) for index in range(len(tokens))])
    return len(tokens)
