"""The messages between the gateway and a worker process: tagged MessagePack behind a length."""

from typing import Any, Union, get_args

import msgspec

from backends.artifacts.progress import Progress
from backends.base import Event, ModelInfo, Request
from backends.system.ipc import HEADER

# A worker sends a report this often, even an empty one, to show that it lives.
PULSE_SECONDS = 1.0
# How long a worker may take to save its cached prompts once its line has closed.
SAVING_SECONDS = 15.0


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Submit(Message):
    job: int
    request: Any


class Cancel(Message):
    job: int


class Loaded(Message):
    info: ModelInfo


class Fetching(Message):
    progress: Progress


class Fetched(Message):
    size_bytes: int


class LoadFailed(Message):
    reason: str


class Report(Message):
    events: list[Event]


Command = Submit | Cancel
# What a worker sends until it has loaded or fetched its model. All after that are reports.
Greeting = Fetching | Loaded | Fetched | LoadFailed

# Requests are dataclasses, since plug-ins see them, and msgspec tags only its own structs. So each
# kind of request travels in a Submit of its own.
_SUBMITS = {
    kind: msgspec.defstruct(f"Submit{kind.__name__}", [("request", kind)], bases=(Submit,))
    for kind in get_args(Request)
}

commands: msgspec.msgpack.Decoder[Command]
commands = msgspec.msgpack.Decoder(Union[Cancel, *_SUBMITS.values()])
greetings: msgspec.msgpack.Decoder[Greeting] = msgspec.msgpack.Decoder(Greeting)
reports = msgspec.msgpack.Decoder(Report)


def frame(message: msgspec.Struct) -> bytes:
    if isinstance(message, Submit):
        message = _SUBMITS[type(message.request)](message.job, message.request)
    body = msgspec.msgpack.encode(message)
    return HEADER.pack(len(body)) + body
