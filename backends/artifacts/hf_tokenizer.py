"""A Tokenizer over a model's own `tokenizer.json`, so that ids are those of transformers."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import tokenizers

from backends.artifacts.checkpoint import Conventions
from backends.base import Vocabulary
from backends.escaping import BREAK, looks_like_control, looks_like_tag

_FILL_IN_MARKERS = [
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),
]
# A document or a filled-in gap ends with one of these, which chat models' configs may omit.
_END_MARKERS = {"<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>", "<|file_sep|>", "\u2581<EOT>"}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others from U+0100 up."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}


_BYTE_OF = _byte_level_alphabet()


def stages(component: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """The steps of a normalizer, pre-tokenizer or decoder, with sequences flattened."""
    if component and component["type"] == "Sequence":
        for key in ("normalizers", "pretokenizers", "decoders", "processors"):
            for child in component.get(key, []):
                yield from stages(child)
    elif component:
        yield component


def is_control(added_token: dict[str, Any]) -> bool:
    return bool(added_token["special"]) or looks_like_control(added_token["content"])


def _is_tag(added_token: dict[str, Any]) -> bool:
    return not is_control(added_token) and looks_like_tag(added_token["content"])


def adds_space(definition: dict[str, Any]) -> bool:
    return any(
        stage["type"] == "Prepend"
        or (stage["type"] == "Metaspace" and stage.get("prepend_scheme") != "never")
        for part in ("normalizer", "pre_tokenizer")
        for stage in stages(definition.get(part))
    )


class HFTokenizer:
    def __init__(self, definition: dict[str, Any], size: int, conventions: Conventions) -> None:
        """`size` is the model's: its embedding table is often padded beyond the vocabulary."""
        source = msgspec.json.encode(_with_escapes(definition))
        self._tokenizer = tokenizers.Tokenizer.from_buffer(source)
        added = definition["added_tokens"]
        self._added = {token["id"]: token["content"] for token in added}
        self._decoders = {stage["type"] for stage in stages(definition.get("decoder"))}
        self._pieces: dict[int, bytes] = {}
        control = {token["id"]: token["content"] for token in added if is_control(token)}
        spelled = set(self._added.values())
        ends = _END_MARKERS | {conventions.named_tokens.get("eos_token")}
        self._bos = self._tokenizer.token_to_id(conventions.named_tokens.get("bos_token", ""))

        # Unigram looks pieces up by their text, so it finds control tokens that were escaped.
        unknown = definition["model"].get("unk_id")
        self._found_by_text = set() if unknown is None else control.keys() - {unknown}

        self.hidden_tokens = frozenset(control)
        self.end_tokens = frozenset(conventions.end_tokens).union(
            token for token, spelling in self._added.items() if spelling in ends
        )
        self.adds_space = adds_space(definition)
        self.vocabulary = Vocabulary(
            size=conventions.second_segment or size,
            pair_frame=self._pair_frame(),
            second_segment=conventions.second_segment,
            longest_token=max(map(len, self._tokenizer.get_vocab())),
            control_tokens=list(control.values()),
            tags=[token["content"] for token in added if _is_tag(token)],
            named_tokens=conventions.named_tokens,
            input_format=conventions.input_format,
            fill_in=next((each for each in _FILL_IN_MARKERS if spelled.issuperset(each)), None),
        )

    def encode(self, text: str, add_special: bool) -> list[int]:
        # Only the batch calls release the GIL, which the step loop needs.
        if self._found_by_text:
            encoding = self._tokenizer.encode_batch([text], add_special_tokens=add_special)[0]
            tokens = list(self._as_written(encoding, text))
        else:
            encoding = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special)[0]
            tokens = encoding.ids
        doubled = tokens[:2] == [self._bos] * 2 and encoding.special_tokens_mask[0]
        return tokens[1:] if add_special and doubled else tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode_batch([list(tokens)], skip_special_tokens=False)[0])

    def piece(self, token: int) -> bytes:
        if token not in self._pieces:
            self._pieces[token] = self._spell(token)
        return self._pieces[token]

    def _as_written(self, encoding: tokenizers.Encoding, text: str) -> Iterator[int]:
        """A control token that the text does not spell exactly becomes its letters."""
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            spelling = self._added[token] if token in self._found_by_text else ""
            # Those that the tokenizer puts around a text have no length.
            if start == end or spelling in text[start:end]:
                yield token
            else:
                yield from (t.id for char in spelling for t in self._tokenizer.model.tokenize(char))

    def _pair_frame(self) -> tuple[list[int], list[int], list[int]]:
        frame: tuple[list[int], list[int], list[int]] = [], [], []
        pair, part = self._tokenizer.encode("a", "b"), 0
        for token, text in zip(pair.ids, pair.sequence_ids, strict=True):
            if text is None:
                frame[part].append(token)
            else:
                part = text + 1
        return frame

    def _spell(self, token: int) -> bytes:
        if token in self._added:
            return str(self._added[token]).encode()
        text: str = self._tokenizer.id_to_token(token) or ""
        if "ByteLevel" in self._decoders and all(char in _BYTE_OF for char in text):
            return bytes(_BYTE_OF[char] for char in text)
        if "ByteFallback" in self._decoders and (match := _BYTE_TOKEN.fullmatch(text)):
            return bytes.fromhex(match[1])
        return text.replace("\u2581", " ").encode()


def _with_escapes(definition: dict[str, Any]) -> dict[str, Any]:
    """Delete BREAK while normalising, which is after control tokens and tags are picked out."""
    delete = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
    normalizers = [delete, *stages(definition.get("normalizer"))]
    return definition | {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "added_tokens": [
            token | {"normalized": False} if is_control(token) or _is_tag(token) else token
            for token in definition["added_tokens"]
        ],
        "truncation": None,
        "padding": None,
    }
