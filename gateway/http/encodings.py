"""Decompresses a request's body."""

import zlib

import zstandard

from gateway.errors import GatewayError, HTTPError, quoted

# With this, zlib takes either gzip's header or its own, which is HTTP's "deflate".
_EITHER_HEADER = 32 + zlib.MAX_WBITS


def decompress(body: bytes, encoding: str, most: int) -> bytes:
    """The result stops one byte past `most`, however large the whole would be."""
    try:
        if encoding == "zstd":
            reader = zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True)
            return reader.read(most + 1)
        if encoding in ("gzip", "x-gzip", "deflate"):
            return _inflate(body, most)
    except (zlib.error, zstandard.ZstdError) as error:
        message = f"The body is not valid {encoding}, as its Content-Encoding says: {error}."
        raise GatewayError(message, code="invalid_json") from error
    raise unsupported(encoding)


def unsupported(encoding: str) -> HTTPError:
    message = f"The Content-Encoding {quoted(encoding)} is not supported here."
    advice = "Send JSON as it is or in gzip, deflate or zstd, and a file as it is."
    return HTTPError(f"{message} {advice}", 415, "unsupported_encoding")


def _inflate(body: bytes, most: int) -> bytes:
    inflater = zlib.decompressobj(_EITHER_HEADER)
    data = inflater.decompress(body, most + 1)
    if len(data) <= most and (inflater.unused_data or not inflater.eof):
        raise zlib.error("it is cut short, or goes on after its end")
    return data
