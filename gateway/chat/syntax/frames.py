"""Reads a frame: the fixed text that stands between one stop of a pattern and the next.

All the ways through the graph are followed at once, and the longest that reaches a stop wins.
No frame is longer than a few hundred characters and its names, which bounds the looking ahead.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gateway.chat.cursor import Cursor, Reading
from gateway.chat.syntax.graph import Node
from gateway.chat.syntax.pieces import ANY_KEY, KEY, Arguments, Piece, Run, Slot, Stop

# What each slot may hold, sorted.
Words = Mapping[Slot, Sequence[str]]
# For each node and the text that it has matched so far, the slots filled on the way to it.
_Threads = dict[tuple[Node, str], dict[Slot, str]]
# Of frames that are equally long, these lose to the others, and the later to the earlier.
_LAST_RESORTS: dict[Piece | None, int] = {Stop.IGNORED: 1, Stop.STRAY: 2, Stop.END: 3}


@dataclass(frozen=True)
class Frame:
    stop: Node
    length: int
    slots: dict[Slot, str]


@dataclass(frozen=True)
class Outcome:
    frame: Frame | None
    # If the text ended where a longer frame could have gone on, all that is left of it.
    unfinished: str | None = None


def find_frame(cursor: Cursor, start: Node, words: Words) -> Reading[Outcome]:
    """The frame that comes next. Nothing is consumed."""
    threads: _Threads = {}
    arrivals = _enter(start, {}, 0, threads)
    length = 0
    while threads and (character := (yield from cursor.peek(1, length))):
        length += 1
        before, threads = threads, {}
        for (node, text), slots in before.items():
            is_whole, may_grow = _fit(node.piece, text + character, words)
            if may_grow:
                threads[node, text + character] = slots
            if is_whole:
                filled = {node.piece: text + character} if isinstance(node.piece, Slot) else {}
                reached = _enter(node.next, slots | filled, length, threads)
                # Spacing alone is no sign that the reply is over.
                arrivals += [
                    f for f in reached if character.strip() or f.stop.piece is not Stop.END
                ]
    best = max(arrivals, key=_merit, default=None)
    return Outcome(best, (yield from cursor.peek(length)) if threads else None)


def _merit(frame: Frame) -> tuple[int, int]:
    return frame.length, -_LAST_RESORTS.get(frame.stop.piece, 0)


def _enter(node: Node, slots: dict[Slot, str], length: int, threads: _Threads) -> list[Frame]:
    arrivals = []
    for first in node.firsts:
        if isinstance(first.piece, Stop | Arguments):
            arrivals.append(Frame(first, length, slots))
        else:
            threads.setdefault((first, ""), slots)
    return arrivals


def _fit(piece: Piece | None, text: str, words: Words) -> tuple[bool, bool]:
    """Whether `text` is the whole of the piece, and whether more of it could follow."""
    if isinstance(piece, str):
        return text == piece, text != piece and piece.startswith(text)
    if isinstance(piece, Run):
        fits = piece.regex.fullmatch(text) is not None
        return fits and len(text) >= piece.least, fits and len(text) < piece.most
    assert isinstance(piece, Slot)
    if piece is KEY and ANY_KEY.regex.fullmatch(text):
        return True, True
    at = bisect_left(words[piece], text)
    near = words[piece][at : at + 2]
    return text in near, any(word != text and word.startswith(text) for word in near)
