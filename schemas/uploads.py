"""A file in a multipart form."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import InstanceOf, WithJsonSchema

from schemas.common import expecting


@dataclass(frozen=True)
class UploadedFile:
    # Where the gateway keeps it until the reply has been sent.
    path: str
    size: int
    # As the caller gave it.
    name: str


FileField = Annotated[
    InstanceOf[UploadedFile],
    expecting("a file, as `curl -F file=@speech.mp3` sends it"),
    WithJsonSchema({"type": "string", "format": "binary"}),
]
