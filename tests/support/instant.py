"""A backend that answers at once, so that the gateway's own cost is all there is to measure."""

from backends.base import Delta, Event, Load, Usage
from tests.support import scripted


class InstantEngine:
    def __init__(self):
        model = scripted.engine(scripted.ScriptedRuntime(max_running=256))
        self.info, self.tokenizer = model.info, model.tokenizer
        self.runtime = None
        self._events = []

    @property
    def busy(self):
        return bool(self._events)

    def add(self, job, request, arrived):
        usage = Usage(prompt_tokens=len(request.prompts[0]), completion_tokens=1)
        deltas = [Delta(0, "ok", finish_reason="stop", tokens=1)]
        self._events.append(Event(job, done=True, usage=usage, deltas=deltas))

    def cancel(self, job):
        return []

    def step(self):
        events, self._events = self._events, []
        return events

    def load(self):
        return Load()


def load(spec, home):
    return InstantEngine()
