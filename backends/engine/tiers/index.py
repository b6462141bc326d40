"""Every piece that a worker knows of, and the longest run of them that a prompt can start from."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from backends.engine.runtime import Saved
from backends.engine.sequence import common_prefix
from backends.engine.tiers.pieces import BLOCK, TOKEN_BYTES, Piece, Worth, chain


@dataclass(eq=False)
class Entry:
    piece: Piece
    size: int
    worth: Worth = field(default_factory=Worth)
    # It is in memory, on disk, or both.
    data: Saved | None = None
    path: Path | None = None


class Index:
    def __init__(self) -> None:
        # By parent, and by whether they are checkpoints.
        self._children: dict[tuple[str, bool], dict[Piece, Entry]] = {}

    def get(self, piece: Piece) -> Entry | None:
        return self._children.get((piece.parent, piece.is_checkpoint), {}).get(piece)

    def add(self, entry: Entry) -> Entry:
        piece = entry.piece
        self._children.setdefault((piece.parent, piece.is_checkpoint), {})[piece] = entry
        return entry

    def remove(self, entry: Entry) -> None:
        piece = entry.piece
        if self.get(piece) is entry:
            del self._children[family := (piece.parent, piece.is_checkpoint)][piece]
            if not self._children[family]:
                del self._children[family]

    def covering(self, piece: Piece) -> Entry | None:
        """The piece itself, or cells that go on beyond it."""
        if (entry := self.get(piece)) or piece.is_checkpoint:
            return entry
        longer = (
            each for each in self._beside(piece) if each.piece.tokens.startswith(piece.tokens)
        )
        return next(longer, None)

    def covered_by(self, piece: Piece) -> list[Entry]:
        if piece.is_checkpoint:
            return []
        return [each for each in self._beside(piece) if piece.tokens.startswith(each.piece.tokens)]

    def longest(
        self, root: str, tokens: bytes, *, needs_checkpoint: bool
    ) -> tuple[list[Entry], int]:
        """The entries in the order to restore them, and how many of `tokens` they supply."""
        cells: list[Entry] = []
        length, checkpoint = 0, None
        for piece in chain(root, tokens):
            entry, shared = self._nearest(piece)
            if entry is None or not shared:
                break
            cells.append(entry)
            length += shared
            if needs_checkpoint:
                within = self._checkpoints_in(piece.checkpoint_at(length))
                checkpoint = max(within, key=lambda each: each.piece.end, default=checkpoint)
            if shared < BLOCK:
                break
        if not needs_checkpoint:
            return cells, length
        if checkpoint is None:
            return [], 0
        length = checkpoint.piece.end
        return [*(each for each in cells if each.piece.start < length), checkpoint], length

    def _nearest(self, piece: Piece) -> tuple[Entry | None, int]:
        if entry := self.get(piece):
            return entry, len(piece.tokens) // TOKEN_BYTES
        wanted = array("i", piece.tokens)
        matches = (
            (each, common_prefix(wanted, array("i", each.piece.tokens), BLOCK))
            for each in self._beside(piece)
        )
        return max(matches, key=lambda match: match[1], default=(None, 0))

    def _checkpoints_in(self, piece: Piece) -> Iterator[Entry]:
        return (each for each in self._beside(piece) if piece.tokens.startswith(each.piece.tokens))

    def _beside(self, piece: Piece) -> Iterator[Entry]:
        return iter(self._children.get((piece.parent, piece.is_checkpoint), {}).values())
