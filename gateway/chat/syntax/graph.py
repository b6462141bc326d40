"""A pattern as a graph, in which each piece points to what may follow it."""

from dataclasses import dataclass, field
from functools import cached_property

from gateway.chat.syntax.pieces import (
    Call,
    Either,
    Pattern,
    Piece,
    Repeat,
    Run,
    Stop,
    Tolerated,
    pieces,
)


@dataclass(eq=False)
class Node:
    # None for a fork.
    piece: Piece | None
    following: list["Node"] = field(default_factory=list)

    @property
    def next(self) -> "Node":
        return self.following[0]

    @cached_property
    def firsts(self) -> list["Node"]:
        """The nodes whose pieces can come first from here."""
        seen, waiting = dict[Node, None](), [self]
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen[node] = None
                if node.piece is None or (isinstance(node.piece, Run) and not node.piece.least):
                    waiting += reversed(node.following)
        return [node for node in seen if node.piece is not None]

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """The strings that can come first from here."""
        return tuple(sorted({each.piece for each in self.firsts if isinstance(each.piece, str)}))


def link(pattern: Pattern, *, for_grammar: bool = False, then: Node | None = None) -> Node:
    """A grammar takes each call as one piece, since what is in it depends on the tool."""
    node = then or Node(Stop.END)
    for piece in reversed(list(pieces(pattern))):
        node = _link_piece(piece, node, for_grammar)
    return node


def _link_piece(piece: Piece, then: Node, for_grammar: bool) -> Node:
    def inner(pattern: Pattern, following: Node) -> Node:
        return link(pattern, for_grammar=for_grammar, then=following)

    match piece:
        case Either():
            return Node(None, [inner(part, then) for part in piece.parts])
        case Repeat():
            fork = Node(None)
            fork.following = [inner(piece.parts, fork), then]
            return fork
        case Tolerated():
            return Node(None) if for_grammar else inner(piece.parts, then)
        case Call() if not for_grammar:
            return inner((piece.parts, Stop.CALL_END), then)
    return Node(piece, [then])
