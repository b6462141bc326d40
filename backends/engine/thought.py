"""Follows the thought that a reply opens with, and says when the engine should close it."""

from collections.abc import Sequence

from backends.base import Thinking, ThoughtCut
from backends.engine.loops import LoopDetector
from backends.engine.runtime import Tokenizer
from backends.escaping import unescape

# Of a reply's tokens, its answer keeps a quarter. It keeps at least the first figure, if that is
# no more than half, and at most the second.
LEAST_KEPT, MOST_KEPT = 256, 4096
_LOOP_CHECK_TOKENS = 8
# A cut waits this many tokens, at most, for a character or the model's own closer to be whole.
_GRACE_TOKENS = 16
# A request to repeat something is looked for in this much of the prompt's end.
_PROMPT_TOKENS = 4096


def kept_for_answer(room: int) -> int:
    return min(room // 2, max(LEAST_KEPT, room // 4), MOST_KEPT)


class Thought:
    """It depends on the tokens alone, so a reply is cut at the same place however it is batched."""

    def __init__(
        self, thinking: Thinking, tokenizer: Tokenizer, prompt: Sequence[int], room: int
    ) -> None:
        """`room` is how many tokens the whole reply may have."""
        self.is_over = False
        self.closing = _tokens_of(tokenizer, thinking.closing)
        self._tokenizer, self._budget = tokenizer, thinking.budget
        self._opener = thinking.opener.strip().encode()
        self._ends = [end.encode() for end in thinking.ends]
        self._text = bytearray()
        # Tokens of the reply, and of the thought since its opener.
        self._written = self._length = self._overdue = 0
        self._loops = LoopDetector(lambda: tokenizer.decode(list(prompt[-_PROMPT_TOKENS:])))
        self._guards, self._has_looped = thinking.loop_guard, False
        latest = room - kept_for_answer(room) - len(self.closing)
        if self._budget is not None and self._budget + len(self.closing) < room:
            # The caller has said how the room is to be shared.
            latest = room
        self._latest = latest if thinking.keep_answer_room and latest > 0 else room

    def see(self, token: int) -> None:
        if self.is_over:
            return
        piece = self._tokenizer.piece(token)
        self._written += 1
        self._text += piece
        if self._opener:
            self._look_for_opener()
            return
        self._length += 1
        self.is_over = any(end in self._text[-len(piece) - len(end) :] for end in self._ends)
        if self._guards and self._length % _LOOP_CHECK_TOKENS == 0 and not self._has_looped:
            self._has_looped = self._loops.is_looping(self._text)

    def cut(self) -> ThoughtCut | None:
        """Why the thought should be closed before the next token, if it should."""
        if self.is_over or self._opener or not (cause := self._cause()):
            return None
        self._overdue += 1
        return None if self._overdue <= _GRACE_TOKENS and self._is_amid_something() else cause

    def is_closed_by(self, tokens: list[int]) -> bool:
        return self._ends[0] in b"".join(map(self._tokenizer.piece, tokens))

    def _cause(self) -> ThoughtCut | None:
        if self._has_looped:
            return "loop"
        if self._budget is not None and self._length >= self._budget:
            return "budget"
        return "token_limit" if self._written >= self._latest else None

    def _look_for_opener(self) -> None:
        self._text = text = self._text.lstrip()
        if text.startswith(self._opener):
            self._text, self._opener = text[len(self._opener) :], b""
        else:
            self.is_over = not self._opener.startswith(text)

    def _is_amid_something(self) -> bool:
        text = self._text
        begun = any(text.endswith(end[:size]) for end in self._ends for size in range(1, len(end)))
        return begun or text[-4:].decode(errors="replace").endswith("\ufffd")


def _tokens_of(tokenizer: Tokenizer, text: str) -> list[int]:
    """Without the spaces that some tokenizers put at the start, and after each control token."""
    tokens, rest = [], unescape(text).encode()
    for token in tokenizer.encode(text, False):
        if (piece := tokenizer.piece(token)) != b" " or rest.startswith(piece):
            tokens.append(token)
            rest = rest.removeprefix(piece)
    return tokens
