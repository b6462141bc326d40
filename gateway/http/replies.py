"""What the handler of an inference route returns: a whole reply, or a stream."""

from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from pydantic import BaseModel

from gateway.errors import GatewayError
from gateway.inference.generation import Generation

UNENFORCED_HEADER = "x-unenforced-keywords"
OMITTED_TOOLS_HEADER = "x-omitted-tools"


class Framing(Protocol):
    """How an API writes the messages of one stream."""

    media_type: str
    ending: str

    def frame(self, message: BaseModel) -> str: ...

    def failure(self, error: GatewayError) -> Sequence[BaseModel]:
        """What a stream ends with if it fails. SDKs take one that merely ends for a success."""


class Whole(NamedTuple):
    # A large one comes in parts.
    body: str | AsyncIterator[str]
    headers: Mapping[str, str] = {}
    media_type: str = "application/json"


class Stream(NamedTuple):
    steps: AsyncIterator[Sequence[BaseModel]]
    framing: Framing
    headers: Mapping[str, str] = {}
    # Gives what is sent after a silence, since clients time out on one.
    heartbeat: Callable[[], Sequence[BaseModel]] = tuple


class Binary(NamedTuple):
    """A file that is sent as it is made."""

    parts: AsyncIterator[bytes]
    media_type: str


Sendable = Whole | Stream | Binary
Reply = BaseModel | Sendable


def whole(body: BaseModel, generation: Generation) -> Whole:
    return Whole(body.model_dump_json(by_alias=True), headers_for(generation))


def headers_for(generation: Generation, omitted_tools: Collection[str] = ()) -> dict[str, str]:
    """`omitted_tools` are the types of tools that were offered, and that the model did not get."""
    lists = {UNENFORCED_HEADER: generation.unenforced, OMITTED_TOOLS_HEADER: omitted_tools}
    return {name: ", ".join(sorted(words)) for name, words in lists.items() if words}


def json_line(message: BaseModel) -> str:
    text = message.model_dump_json(by_alias=True)
    if not text.isascii():
        # Some clients split lines as str.splitlines does, which is at these too.
        for separator in "\x85\u2028\u2029":
            text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text


class ServerSentEvents:
    """The part of a Framing that most APIs share."""

    media_type = "text/event-stream"
    ending = ""

    def frame(self, message: BaseModel) -> str:
        return f"data: {json_line(message)}\n\n"
