"""A saved sequence is a chain of pieces, so that prompts share what they have in common.

Each piece is named by a digest of its tokens and of its parent's name. The first one's parent
stands for the model, the adapter and the scope, so a name is never found under any other.
"""

import hashlib
import math
from typing import NamedTuple

import msgspec

# Tokens in a piece. A turn writes one piece again, and copying one is the shortest pause.
BLOCK = 256
TOKEN_BYTES = 4
# A use counts half as much after this long.
HALF_LIFE_SECONDS = 86_400


def digest(*parts: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()[:32]


class Piece(msgspec.Struct, frozen=True, array_like=True):
    """The cached cells of some tokens, or else the checkpoint that follows those tokens."""

    parent: str
    start: int
    tokens: bytes
    is_checkpoint: bool = False

    @property
    def name(self) -> str:
        return digest(self)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens) // TOKEN_BYTES

    def checkpoint_at(self, length: int) -> "Piece":
        tokens = self.tokens[: (length - self.start) * TOKEN_BYTES]
        return Piece(self.parent, self.start, tokens, is_checkpoint=True)


def chain(root: str, tokens: bytes) -> list[Piece]:
    pieces: list[Piece] = []
    for start in range(0, len(tokens) // TOKEN_BYTES, BLOCK):
        block = tokens[start * TOKEN_BYTES : (start + BLOCK) * TOKEN_BYTES]
        pieces.append(Piece(pieces[-1].name if pieces else root, start, block))
    return pieces


class Worth(NamedTuple):
    """The work of reading every prompt that has used a piece, with older uses counting less.

    A use of a piece is also one of its parent, so a chain is given up from its end.
    """

    work: float = 0.0
    used_at: float = 0.0

    def after_use(self, work: float, now: float) -> "Worth":
        fading = 0.5 ** (max(0.0, now - self.used_at) / HALF_LIFE_SECONDS)
        return Worth(self.work * fading + work, max(now, self.used_at))

    def rank(self, piece: Piece | None, half_life: float = HALF_LIFE_SECONDS) -> tuple[float, int]:
        """The lowest is the first to go."""
        if piece is None or not 0 < self.work < math.inf:
            return -math.inf, 0
        return math.log2(self.work) + self.used_at / half_life, -piece.end - piece.is_checkpoint
