"""Writes a `tokenizer.json` as a GGUF vocabulary.

Hearthgate tokenises with the embedded original. The translation is what libllama needs in
order to load the file, and what other llama.cpp programs tokenise with.
"""

import base64
import json
import logging
import re
from typing import Any

from gguf import GGUFWriter, TokenType

from backends.artifacts.checkpoint import Checkpoint
from backends.artifacts.hf_tokenizer import HFTokenizer, adds_space, is_control, stages
from backends.errors import LoadError
from backends.llamacpp.keys import TOKENIZER_KEY

log = logging.getLogger(__name__)

# libllama's name for a pre-tokenizer, by a part of its pattern that the later ones lack.
_PRE_TOKENIZERS = {
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?": "tekken",
    r"?\p{L}+|\p{N}{1,3}| ?": "llama-bpe",
    r"?\p{L}+|\p{N}| ?": "qwen2",
}
_TOKEN_ID_KEYS = {
    "bos": ("cls_token", "bos_token"),
    "eos": ("eos_token", "sep_token"),
    "unknown": ("unk_token",),
    "padding": ("pad_token",),
    "seperator": ("sep_token",),  # GGUF spells it so.
}


def write_vocabulary(writer: GGUFWriter, checkpoint: Checkpoint, size: int) -> None:
    definition = checkpoint.tokenizer
    tokens, types = _token_table(definition, size)
    _write_special_tokens(writer, checkpoint, tokens)
    kind = _model_type(definition["model"])
    if kind == "WordPiece":
        tokens = _write_wordpiece(writer, definition, tokens, types)
    elif kind == "Unigram":
        _write_unigram(writer, definition, size)
    elif definition["model"].get("byte_fallback"):
        _write_sentencepiece(writer, definition, tokens, types)
    elif kind == "BPE":
        _write_byte_level(writer, definition)
    else:
        raise LoadError(f"a {kind} tokenizer cannot be converted; serve a GGUF of this model")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_string(TOKENIZER_KEY, json.dumps(definition, ensure_ascii=False))
    named = checkpoint.chat_templates.items()
    writer.add_chat_template([{"name": name, "template": source} for name, source in named])


def _model_type(model: dict[str, Any]) -> str:
    """Files from early versions of `tokenizers` do not state it."""
    signs = {"merges": "BPE", "max_input_chars_per_word": "WordPiece", "unk_id": "Unigram"}
    return str(model.get("type") or next((signs[key] for key in signs if key in model), "unknown"))


def _token_table(definition: dict[str, Any], size: int) -> tuple[list[str], list[int]]:
    vocab = definition["model"]["vocab"]
    ids = vocab if isinstance(vocab, dict) else {text: i for i, (text, _) in enumerate(vocab)}
    table = {index: (text, TokenType.NORMAL) for text, index in ids.items()}
    for token in definition["added_tokens"]:
        kind = TokenType.CONTROL if is_control(token) else TokenType.USER_DEFINED
        table[token["id"]] = (token["content"], kind)
    if max(table) >= size:
        raise LoadError(f"the tokenizer has id {max(table)}, but the weights have {size} tokens")
    rows = [table.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]
    return [text for text, _ in rows], [int(kind) for _, kind in rows]


def _write_special_tokens(writer: GGUFWriter, checkpoint: Checkpoint, tokens: list[str]) -> None:
    named = checkpoint.conventions.named_tokens
    for key, names in _TOKEN_ID_KEYS.items():
        if found := [named[name] for name in names if named.get(name) in tokens]:
            writer.add_uint32(f"tokenizer.ggml.{key}_token_id", tokens.index(found[0]))
    # Configs are often wrong about what is added, so ask the tokenizer itself.
    tokenizer = HFTokenizer(checkpoint.tokenizer, len(tokens), checkpoint.conventions)
    bare, framed = tokenizer.encode("a", False), tokenizer.encode("a", True)
    writer.add_add_bos_token(framed[:1] != bare[:1])
    writer.add_add_eos_token(framed[-1:] != bare[-1:])


def _merges(definition: dict[str, Any]) -> list[list[str]]:
    merges = definition["model"]["merges"]
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]


def _write_byte_level(writer: GGUFWriter, definition: dict[str, Any]) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer_name(list(stages(definition.get("pre_tokenizer")))))
    writer.add_token_merges([" ".join(pair) for pair in _merges(definition)])
    if any(stage["type"] == "NFC" for stage in stages(definition.get("normalizer"))):
        writer.add_bool("tokenizer.ggml.normalizer.nfc", True)


def _pre_tokenizer_name(steps: list[dict[str, Any]]) -> str:
    kinds = [step["type"] for step in steps]
    if kinds == ["ByteLevel"]:
        return "gpt-2"
    if kinds == ["Digits", "ByteLevel"]:
        return "smollm"
    if kinds == ["Split", "ByteLevel"]:
        for part, name in _PRE_TOKENIZERS.items():
            if part in steps[0]["pattern"].get("Regex", ""):
                return name
    log.warning(
        "llama.cpp lacks this pre-tokenizer: only Hearthgate will tokenise the file exactly"
    )
    return "default"


def _write_sentencepiece(
    writer: GGUFWriter, definition: dict[str, Any], tokens: list[str], types: list[int]
) -> None:
    # libllama merges the pair whose result scores highest, so earlier merges score higher.
    ranks: dict[str, int] = {}
    for pair in _merges(definition):
        ranks.setdefault("".join(pair), len(ranks))
    for index, text in enumerate(tokens):
        if re.fullmatch(r"<0x[0-9A-F]{2}>", text):
            types[index] = TokenType.BYTE
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(text, len(tokens))) for text in tokens])
    writer.add_add_space_prefix(adds_space(definition))


def _write_wordpiece(
    writer: GGUFWriter, definition: dict[str, Any], tokens: list[str], types: list[int]
) -> list[str]:
    """WordPiece marks a word's continuations; libllama marks its start."""
    normalizers = list(stages(definition.get("normalizer")))
    lowercase = any(each.get("lowercase") or each["type"] == "Lowercase" for each in normalizers)
    writer.add_tokenizer_model("bert")
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", lowercase)

    def respell(text: str) -> str:
        return text[2:] if text.startswith("##") and text != "##" else "\u2581" + text

    pairs = zip(tokens, types, strict=True)
    return [respell(text) if kind == TokenType.NORMAL else text for text, kind in pairs]


def _write_unigram(writer: GGUFWriter, definition: dict[str, Any], size: int) -> None:
    scores = [float(score) for _, score in definition["model"]["vocab"]]
    writer.add_tokenizer_model("t5")
    writer.add_token_scores(scores + [-1e4] * (size - len(scores)))
    writer.add_add_space_prefix(adds_space(definition))
    writer.add_remove_extra_whitespaces(True)
    for stage in stages(definition.get("normalizer")):
        if stage["type"] == "Precompiled":
            writer.add_precompiled_charsmap(base64.b64decode(stage["precompiled_charsmap"]))
