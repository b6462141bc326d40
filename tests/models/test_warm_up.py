"""When a model that has loaded indexes its vocabulary."""

import asyncio
from types import SimpleNamespace

from gateway.models.served import ServedModel
from gateway.settings import ModelSettings
from tests.support import scripted


def test_it_waits_until_no_request_would_be_paused(monkeypatch):
    monkeypatch.setattr("gateway.models.served._WARM_UP_DELAY_SECONDS", 0)
    info, looks = scripted.engine(scripted.ScriptedRuntime()).info, [False, True, True]

    async def first_request():
        sent = asyncio.Queue()
        backend = SimpleNamespace(submit=lambda request, _: sent.put(request))
        ServedModel("chat", ModelSettings(source="a/b"), backend, info).warm_grammars(looks.pop)
        return await sent.get()

    assert asyncio.run(first_request()).is_warm_up
    assert looks == []
