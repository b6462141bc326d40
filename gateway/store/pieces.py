"""Texts that share most of their lines, such as a conversation at each of its turns.

A text is kept as a tree of small pieces, each named by its digest, as git keeps folders. A leaf
holds a line or a part of one, and a branch holds the digests of its children. So a key stores any
line once, and a text that extends or shortens another adds only a few branches. A piece stays for
as long as a branch or a response points to it.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, delete, insert, select

from gateway.store import quota
from gateway.store.database import Store
from gateway.store.tables import links, loose_pieces, pieces, responses

_DIGEST_BYTES, _LEAF_BYTES, _LINK_BYTES = 16, 2**16, 48
# A long item's id gets a leaf of its own: one that a client sends again differs in nothing else.
_ID_BYTES, _LONG_BYTES = 128, 1024
_USUAL_CHILDREN, _MOST_CHILDREN = 8, 32
# Of one transaction or query.
_PAGE_PIECES, _PAGE_BYTES = 200, 2**20


class Piece(NamedTuple):
    digest: bytes
    is_branch: bool
    data: bytes

    @property
    def children(self) -> list[bytes]:
        starts = range(0, len(self.data) if self.is_branch else 0, _DIGEST_BYTES)
        return [self.data[at : at + _DIGEST_BYTES] for at in starts]

    @property
    def size(self) -> int:
        return quota.ROW_BYTES + len(self.data) + _LINK_BYTES * len(self.children)


class GoneError(Exception):
    """The text was deleted while it was being read."""


class Trees:
    """Cuts one key's texts into pieces. No piece is shared with another key."""

    def __init__(self, key_id: str) -> None:
        self._key_id, self._pieces = key_id, dict[bytes, Piece]()

    def add(self, lines: Iterable[bytes]) -> bytes:
        """Returns the digest of the text's root. No line may hold a line feed."""
        level = [self._name(part, False) for line in lines for part in _parts(line + b"\n")]
        while len(level) != 1:
            level = [self._name(b"".join(group), True) for group in _groups(level)]
        return level[0]

    def pages(self) -> list[list[Piece]]:
        """A branch comes before its children, so that once written it keeps them from deletion."""
        pages: list[list[Piece]] = [[]]
        size = 0
        for piece in reversed(self._pieces.values()):
            if len(pages[-1]) == _PAGE_PIECES or size > _PAGE_BYTES:
                pages.append([])
                size = 0
            pages[-1].append(piece)
            size += piece.size
        return pages

    def _name(self, data: bytes, is_branch: bool) -> bytes:
        digest = hashlib.sha256(f"{self._key_id} {is_branch:d} ".encode() + data).digest()
        piece = Piece(digest[:_DIGEST_BYTES], is_branch, data)
        return self._pieces.setdefault(piece.digest, piece).digest


def _parts(line: bytes) -> list[bytes]:
    cuts = range(_ID_BYTES, len(line), _LEAF_BYTES) if len(line) > _LONG_BYTES else ()
    return [line[start:end] for start, end in pairwise([0, *cuts, len(line)])]


def _groups(digests: list[bytes]) -> list[list[bytes]]:
    """The digests decide where a group ends, so dropping a text's start changes few groups."""
    groups: list[list[bytes]] = [[]]
    for digest in digests:
        last = groups[-1]
        if len(last) == _MOST_CHILDREN or (len(last) > 1 and digest[0] % _USUAL_CHILDREN == 0):
            groups.append([])
        groups[-1].append(digest)
    return groups


def missing(connection: Connection, page: list[Piece]) -> list[Piece]:
    wanted = pieces.c.digest.in_([piece.digest for piece in page])
    present = set(connection.scalars(select(pieces.c.digest).where(wanted)))
    return [piece for piece in page if piece.digest not in present]


def write(connection: Connection, key_id: str, page: list[Piece]) -> int:
    """Returns the size of those that were new."""
    if new := missing(connection, page):
        rows = [piece._asdict() | {"key_id": key_id, "bytes": piece.size} for piece in new]
        connection.execute(insert(pieces), rows)
    if pairs := _links_of(new):
        connection.execute(insert(links), pairs)
    return sum(piece.size for piece in new)


def read(store: Store, root: bytes) -> Iterator[bytes]:
    """The text's lines. No connection is held between two of them."""
    started: list[bytes] = []
    for leaf in _leaves(store, [root]):
        started.append(leaf.removesuffix(b"\n"))
        if leaf.endswith(b"\n"):
            yield b"".join(started)
            started.clear()


def _leaves(store: Store, digests: list[bytes]) -> Iterator[bytes]:
    """All of a tree's leaves are at one depth."""
    for start in range(0, len(digests), _PAGE_PIECES):
        wanted = digests[start : start + _PAGE_PIECES]
        with store.reading() as connection:
            found = {piece.digest: piece for piece in _fetch(connection, wanted)}
        if len(found) < len(set(wanted)):
            raise GoneError
        yield from (found[each].data for each in wanted if not found[each].is_branch)
        yield from _leaves(store, [child for each in wanted for child in found[each].children])


def let_go(connection: Connection, digests: Sequence[bytes]) -> None:
    """For pieces that something has stopped pointing to. `remove_some_loose` does the rest."""
    if digests:
        known = select(loose_pieces.c.digest).where(loose_pieces.c.digest.in_(digests))
        if new := set(digests) - set(connection.scalars(known)):
            connection.execute(insert(loose_pieces), [{"digest": each} for each in new])


def remove_some_loose(connection: Connection) -> bool:
    """False once there are none."""
    loose = connection.scalars(select(loose_pieces.c.digest).limit(_PAGE_PIECES)).all()
    if not loose:
        return False
    pointers = links.c.child, responses.c.body, responses.c.input
    unused = select(pieces.c.digest, pieces.c.key_id, pieces.c.bytes).where(
        pieces.c.digest.in_(loose),
        *(~select(each).where(each == pieces.c.digest).exists() for each in pointers),
    )
    freed, doomed, later = Counter[str](), list[bytes](), set[bytes]()
    for digest, key_id, size in connection.execute(unused).all():
        if freed.total() > _PAGE_BYTES:
            later.add(digest)
        else:
            freed[key_id] += size
            doomed.append(digest)
    connection.execute(delete(loose_pieces).where(loose_pieces.c.digest.in_(set(loose) - later)))
    _remove(connection, doomed)
    for key_id, size in freed.items():
        quota.charge(connection, key_id, -size)
    return True


def _remove(connection: Connection, digests: list[bytes]) -> None:
    if pairs := _links_of(_fetch(connection, digests)):
        connection.execute(delete(links).where(*(c == bindparam(c.name) for c in links.c)), pairs)
        let_go(connection, [pair["child"] for pair in pairs])
    connection.execute(delete(pieces).where(pieces.c.digest.in_(digests)))


def _fetch(connection: Connection, digests: list[bytes]) -> list[Piece]:
    query = select(*(pieces.c[name] for name in Piece._fields)).where(pieces.c.digest.in_(digests))
    return list(map(Piece._make, connection.execute(query)))


def _links_of(page: list[Piece]) -> list[dict[str, bytes]]:
    return [{"child": c, "parent": piece.digest} for piece in page for c in set(piece.children)]
