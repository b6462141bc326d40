"""Decompresses a request's body."""

import gzip
import io
import zlib

import zstandard

from gateway.constraints import budget
from gateway.errors import GatewayError, HTTPError, quoted


def decompress(body: bytes, encoding: str, most: int) -> bytes:
    """The result stops one byte past `most`, however large the whole would be."""
    try:
        if encoding == "zstd":
            reader = zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True)
            return reader.read(most + 1)
        if encoding in ("gzip", "x-gzip"):
            return gzip.GzipFile(fileobj=_Paced(body)).read(most + 1)
        if encoding == "deflate":
            return zlib.decompressobj().decompress(body, most + 1)
    except (zlib.error, zstandard.ZstdError, gzip.BadGzipFile, EOFError) as error:
        message = f"The body is not valid {encoding}, as its Content-Encoding says: {error}."
        raise GatewayError(message, code="invalid_json") from error
    raise unsupported(encoding)


def unsupported(encoding: str) -> HTTPError:
    message = f"The Content-Encoding {quoted(encoding)} is not supported here."
    advice = "Send JSON as it is or in gzip, deflate or zstd, and a file as it is."
    return HTTPError(f"{message} {advice}", 415, "unsupported_encoding")


class _Paced(io.BytesIO):
    """A body can be a million empty gzip members, which Python reads one by one."""

    def read(self, size: int | None = -1, /) -> bytes:
        budget.check()
        return super().read(size)
