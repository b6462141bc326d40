"""The worker that `serve` starts ahead of its first model."""

import asyncio
import os
from functools import partial

import pytest

from backends.planning.room import Room
from backends.process import spare
from backends.process.link import LocalLink
from backends.process.worker import Worker
from backends.spec import ModelSpec
from tests.support.tiny_gguf import write_gguf

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize(("variables", "is_used"), [({}, True), ({"OMP_NUM_THREADS": "77"}, False)])
def test_a_spare_serves_unless_the_model_needs_other_variables(tmp_path, variables, is_used):
    spec = ModelSpec(source=str(write_gguf(tmp_path / "a.gguf", context=2**22)), threads=1)
    environment = os.environ | variables | Room(budget=400 * 10**6).environment()
    worker = Worker("a", spec, tmp_path, spawn=partial(LocalLink.spawn, environment=environment))
    spare.start_spare("auto")
    process = spare._spares[-1].process

    async def load():
        try:
            info = await worker.start()
            return info.plan.host_bytes, process.poll() is None
        finally:
            await worker.close()

    size, was_running = asyncio.run(load())
    assert was_running == is_used
    # Either way, it was told of the budget, which is less than its whole context would take.
    assert size <= 400 * 10**6
    assert process.poll() is not None
