"""The messages between the gateway and a worker process: MessagePack behind a length."""

from typing import NamedTuple, get_args

import msgspec

from backends.base import Event, ModelInfo, Request
from backends.system.ipc import HEADER

# A worker sends an empty list of events this often, to show that it lives.
PULSE_SECONDS = 1.0

_REQUEST_DECODERS = {kind.__name__: msgspec.msgpack.Decoder(kind) for kind in get_args(Request)}
_commands = msgspec.msgpack.Decoder(tuple[int, str, msgspec.Raw])

# A worker's first message says what it loaded, how many bytes it fetched, or why it could not.
greetings = msgspec.msgpack.Decoder(ModelInfo | int | str)
events = msgspec.msgpack.Decoder(list[Event])


class Command(NamedTuple):
    job: int
    # None cancels the job.
    request: Request | None


def frame(message: Command | list[Event] | ModelInfo | int | str) -> bytes:
    if isinstance(message, Command):
        body = msgspec.msgpack.encode(
            (message.job, type(message.request).__name__, message.request)
        )
    else:
        body = msgspec.msgpack.encode(message)
    return HEADER.pack(len(body)) + body


def read_command(body: bytes) -> Command:
    job, kind, request = _commands.decode(body)
    return Command(job, None if kind == "NoneType" else _REQUEST_DECODERS[kind].decode(request))
