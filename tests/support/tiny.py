"""Tiny random models, for the architectures that have no small real one."""

import copy
import json

import torch
import transformers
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


def random_model(model_type, dtype=torch.float32, **config):
    """In float32, with values that `dtype` holds exactly."""
    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(SHAPE | config))
    model = transformers.AutoModelForCausalLM.from_config(settings, attn_implementation="eager")
    with torch.no_grad():
        # Norms start at one and biases at zero, which would hide a mix-up among them.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
            parameter.copy_(parameter.to(dtype))
    return model.eval()


def save_model(folder, model_type, tokenizer="qwen2", dtype=torch.float32, **config):
    model = random_model(model_type, dtype, **config)
    copy.deepcopy(model).to(dtype).save_pretrained(folder, max_shard_size="200KB")
    return model, save_tokenizer(folder, tokenizer)


def save_base(folder, model_type, kind=transformers.AutoModel, template=None, **config):
    """What sentence-transformers builds on."""
    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(model_type, **SHAPE | config)
    kind.from_config(settings).save_pretrained(folder)
    tokenizer = save_tokenizer(folder, "llama3")
    tokenizer.pad_token, tokenizer.chat_template = "<unk>", template
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_embedder(folder, model_type, pooling, normalize, head=(), prompts=None, **config):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    base = save_base(folder.with_name(f"{folder.name}-base"), model_type, **config)
    stack = [modules.Transformer(base, max_seq_length=100), modules.Pooling(64, pooling), *head]
    stack += [modules.Normalize()] * normalize
    model = SentenceTransformer(modules=stack, prompts=prompts, device="cpu")
    model.save(str(folder), create_model_card=False)
    return model


def reference_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()
