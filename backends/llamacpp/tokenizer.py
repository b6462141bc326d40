"""A Tokenizer over the vocabulary of a GGUF file."""

import ctypes
import re
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from backends.base import Vocabulary
from backends.escaping import BREAK, any_of, looks_like_control, looks_like_tag, unescape
from backends.llamacpp.library import lib

_WHITESPACE = " \t\n\v\f\r"
# Put before a text, this takes the space that libllama would add, and merges with nothing.
_LEAD = "\x02"


class GGUFTokenizer:
    def __init__(self, vocab: Any) -> None:
        self._vocab = vocab
        tokens = range(lib.llama_vocab_n_tokens(vocab))
        self._pieces = [self._read_piece(token) for token in tokens]
        self._control = {
            self._spelling(token): token
            for token in tokens
            if self._is_control(token) and self._pieces[token]
        }
        self._splitter = re.compile(f"({any_of(self._control)})")
        added = (t for t in tokens if self._has(t, lib.LLAMA_TOKEN_ATTR_USER_DEFINED))
        self._tags = list(filter(looks_like_tag, map(self._spelling, added)))
        self._tag = re.compile(any_of(self._tags))
        self._opening, self._closing = self._special_frame()

        self.hidden_tokens = frozenset(self._control.values())
        self.end_tokens = frozenset(t for t in tokens if lib.llama_vocab_is_eog(vocab, t))
        self.adds_space = b"".join(map(self.piece, self._encode_text("a"))).startswith(b" ")
        self._lead = _LEAD if self.adds_space else ""
        self._lead_length = len(self._encode_text(self._lead))
        self.vocabulary = self._describe()

    def encode(self, text: str, add_special: bool) -> list[int]:
        """Control tokens are found here: libllama reads either all of them or none."""
        parts = self._splitter.split(text)
        markers = [self._control[part] for part in parts[1::2]]
        tokens: list[int] = []
        for before, run, after in zip([None, *markers], parts[::2], [*markers, None], strict=True):
            if before is not None:
                tokens.append(before)
            tokens += self._encode_run(self._strip(run, before, after))
        if not add_special:
            return tokens
        opening = [] if tokens[: len(self._opening)] == self._opening else self._opening
        return opening + tokens + self._closing

    def decode(self, tokens: Sequence[int]) -> str:
        text = b"".join(map(self.piece, tokens)).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_space else text

    def piece(self, token: int) -> bytes:
        return self._pieces[token]

    def _encode_run(self, run: str) -> list[int]:
        """libllama always matches user-defined tokens, so it gets an escaped one in two halves."""
        text = unescape(run)
        breaks = accumulate(map(len, run.split(BREAK)[:-1]))
        cuts = [at for at in breaks if at and self._tag.match(text, at - 1)]
        first, *rest = (text[start:end] for start, end in pairwise([0, *cuts, None]))
        tokens = self._encode_text(first)
        for part in rest:
            tokens += self._encode_text(self._lead + part)[self._lead_length :]
        return tokens

    def _encode_text(self, text: str, add_special: bool = False) -> list[int]:
        data = text.encode()
        room = len(data) + 8
        while True:
            buffer = (lib.llama_token * room)()
            count = lib.llama_tokenize(
                self._vocab, data, len(data), buffer, room, add_special, False
            )
            if count >= 0:
                return list(buffer[:count])
            room = -count

    def _strip(self, run: str, before: int | None, after: int | None) -> str:
        """Some control tokens, Phi-3's for one, swallow the whitespace beside them."""
        if before is not None and self._has(before, lib.LLAMA_TOKEN_ATTR_RSTRIP):
            run = run.lstrip(_WHITESPACE)
        if after is not None and self._has(after, lib.LLAMA_TOKEN_ATTR_LSTRIP):
            run = run.rstrip(_WHITESPACE)
        return run

    def _special_frame(self) -> tuple[list[int], list[int]]:
        """The tokens that libllama puts before and after a text."""
        bare, framed = self._encode_text("a"), self._encode_text("a", add_special=True)
        start = framed.index(bare[0]) if bare else len(framed)
        return framed[:start], framed[start + len(bare) :]

    def _describe(self) -> Vocabulary:
        named = {
            "bos_token": lib.llama_vocab_bos(self._vocab),
            "eos_token": lib.llama_vocab_eos(self._vocab),
            "pad_token": lib.llama_vocab_pad(self._vocab),
            "sep_token": lib.llama_vocab_sep(self._vocab),
        }
        prefix, suffix, middle = (
            self._spelling(find(self._vocab))
            for find in (lib.llama_vocab_fim_pre, lib.llama_vocab_fim_suf, lib.llama_vocab_fim_mid)
        )
        # RoBERTa's family doubles the token between two texts, and BERT's does not.
        is_wordpiece = lib.llama_vocab_type(self._vocab) == lib.LLAMA_VOCAB_TYPE_WPM
        separator = [] if is_wordpiece else self._closing
        return Vocabulary(
            size=len(self._pieces),
            longest_token=max(map(len, self._pieces)),
            control_tokens=list(self._control),
            tags=[tag for tag in self._tags if tag not in self._control],
            named_tokens={name: self._spelling(t) for name, t in named.items() if t >= 0},
            fill_in=(prefix, suffix, middle) if prefix and suffix and middle else None,
            pair_frame=(self._opening, self._closing + separator, self._closing),
            # Publishers of GGUF files often cut BOS from the template, as llama.cpp adds it.
            chat_opening="".join(map(self._spelling, self._opening)),
        )

    def _has(self, token: int, attributes: int) -> bool:
        return bool(lib.llama_vocab_get_attr(self._vocab, token) & attributes)

    def _is_control(self, token: int) -> bool:
        # A user-defined token that ends a turn, as Gemma 4's <|tool_response> does, is both kinds.
        if self._has(token, lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_UNKNOWN):
            return True
        is_added = self._has(token, lib.LLAMA_TOKEN_ATTR_USER_DEFINED)
        return is_added and looks_like_control(self._spelling(token))

    def _spelling(self, token: int) -> str:
        return self._pieces[token].decode(errors="replace") if token >= 0 else ""

    def _read_piece(self, token: int, room: int = 64) -> bytes:
        buffer = ctypes.create_string_buffer(room)
        size = lib.llama_token_to_piece(self._vocab, token, buffer, room, 0, True)
        return buffer.raw[:size] if size >= 0 else self._read_piece(token, -size)
