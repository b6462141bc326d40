"""The messages between the gateway and a worker process: MessagePack behind a length."""

import struct

import msgspec

from backends.base import Event, ModelInfo, Request

HEADER = struct.Struct("<I")


class Command(msgspec.Struct, array_like=True):
    job: int
    # None cancels the job.
    request: Request | None


# A worker's first message says what it loaded, or why it could not.
greetings = msgspec.msgpack.Decoder(ModelInfo | str)
commands = msgspec.msgpack.Decoder(Command)
events = msgspec.msgpack.Decoder(list[Event])


def frame(message: Command | list[Event] | ModelInfo | str) -> bytes:
    body = msgspec.msgpack.encode(message)
    return HEADER.pack(len(body)) + body
