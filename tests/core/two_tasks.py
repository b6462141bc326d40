"""A plug-in whose model both generates and embeds, and which has a setting of its own."""

import struct
from dataclasses import replace

from pydantic import Field

from backends.base import Embed, Event, Usage
from backends.errors import RequestError
from backends.spec import ModelSpec
from tests.support import scripted


class Settings(ModelSpec):
    height: float = Field(1, gt=0)


class Fussy(scripted.ScriptedRuntime):
    def forward(self, chunks):
        if any(b"~~~" in bytes(t % 256 for t in chunk.tokens) for chunk in chunks):
            raise RequestError("it has tildes")
        return super().forward(chunks)


class TwoTasks:
    def __init__(self, height):
        self._writer = scripted.engine(Fussy(batch_tokens=512))
        self.info = replace(self._writer.info, other_tasks=frozenset({"embed"}), dimensions=1)
        self._vector, self._events = struct.pack("<f", height), []

    def __getattr__(self, name):
        return getattr(self._writer, name)

    @property
    def busy(self):
        return bool(self._events) or self._writer.busy

    def add(self, job, request, arrived):
        if isinstance(request, Embed):
            usage = Usage(prompt_tokens=len(request.inputs[0]))
            self._events.append(Event(job, done=True, usage=usage, vectors=[self._vector]))
        else:
            self._writer.add(job, request, arrived)

    def step(self):
        events, self._events = self._events, []
        return events or self._writer.step()


def load(spec, home):
    return TwoTasks(spec.height)
