"""Loads a model, fills its cache, and prints its plan beside the memory that the process took."""

import json
import sys
from pathlib import Path

import psutil

from backends.base import Embed
from backends.engine.runtime import Chunk
from backends.process.loading import load_engines
from backends.spec import ModelSpec


def fill(engine):
    context = engine.info.context
    if engine.info.task != "generate":
        engine.add(1, Embed([[7] * context]), 0.0)
        while engine.busy:
            engine.step()
        return
    while engine.scheduler.cache.evict():
        pass
    for at in range(0, engine.runtime.capacity, 512):
        engine.runtime.forward([Chunk(at // context, at % context, [7] * 512, 1)])


def main(settings, home, fills):
    [engine] = load_engines(ModelSpec.model_validate_json(settings), Path(home))
    sizes = {"planned": engine.info.plan.host_bytes, "context": engine.info.context}
    sizes["loaded"] = psutil.Process().memory_info().rss
    if fills == "True":
        fill(engine)
    print(json.dumps(sizes | {"filled": psutil.Process().memory_info().rss}))


if __name__ == "__main__":
    main(*sys.argv[1:])
