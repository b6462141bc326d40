"""One piece in one file: a preamble, the piece's description, and its data."""

import os
import struct
import tempfile
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
from xxhash import xxh3_128

from backends.engine.runtime import Saved
from backends.engine.tiers.folder import PARTIAL
from backends.engine.tiers.pieces import Piece, Worth

_MAGIC = b"hgcache1"
# The first field changes with each use, and so is outside the checksum. Then come the magic, the
# checksum and the size of the description.
_WORK, _PREAMBLE = struct.Struct("<d"), struct.Struct("<d8s16sH")
# More than a preamble and a description ever take.
MOST_OVERHEAD = 2048


class DamagedError(OSError):
    """The file is not the piece that its name says."""


def write(path: Path, piece: Piece, data: Saved, worth: Worth) -> None:
    """It is not synced: after a power cut, the checksum finds what was left unwritten."""
    description = msgspec.msgpack.encode(piece)
    checksum = _checksum(description, data)
    descriptor, partial = tempfile.mkstemp(PARTIAL, dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(_PREAMBLE.pack(worth.work, _MAGIC, checksum, len(description)) + description)
            file.write(data.data)
        os.utime(partial, (worth.used_at, worth.used_at))
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)


def note_use(path: Path, worth: Worth) -> None:
    with path.open("r+b") as file:
        file.write(_WORK.pack(worth.work))
    os.utime(path, (worth.used_at, worth.used_at))


def describe(path: Path) -> tuple[Piece, float]:
    """The piece and its work, without reading its data."""
    with path.open("rb") as file:
        return _read_start(file, path)[:2]


def read(path: Path) -> Saved:
    """Into memory of our own, since a mapped file that someone shortens would end the process."""
    with path.open("rb") as file:
        piece, _, checksum = _read_start(file, path)
        data = np.empty(max(0, os.fstat(file.fileno()).st_size - file.tell()), np.uint8)
        file.readinto(data.data)
    if _checksum(msgspec.msgpack.encode(piece), data) != checksum:
        raise DamagedError(f"{path} is damaged")
    return data


def _read_start(file: BinaryIO, path: Path) -> tuple[Piece, float, bytes]:
    try:
        work, magic, checksum, size = _PREAMBLE.unpack(file.read(_PREAMBLE.size))
        piece = msgspec.msgpack.decode(file.read(size), type=Piece)
    except (struct.error, ValueError, msgspec.DecodeError) as error:
        raise DamagedError(f"{path} is damaged") from error
    if magic != _MAGIC or piece.name != path.stem:
        raise DamagedError(f"{path} holds something else")
    return piece, work, checksum


def _checksum(description: bytes, data: Saved) -> bytes:
    checksum = xxh3_128(description)
    checksum.update(data.data)
    return checksum.digest()
