"""Prometheus metrics. Labels come from the settings and the route table, never from a request."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from backends.base import Load
from gateway.inference.context import RequestContext
from gateway.models.catalog import Catalog
from gateway.models.managed import ManagedModel

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_COUNTERS = {
    "requests": ("HTTP requests that have ended.", "route", "status"),
    "model_requests": ("Requests that reached a model.", "model", "outcome"),
    "prompt_tokens": ("Prompt tokens, cached ones included.", "model"),
    "cached_tokens": ("Prompt tokens that came from the cache.", "model"),
    "cache_hits": ("Prompts of which a part came from this tier.", "model", "source"),
    "cache_misses": ("Prompts of which a part had to be read, and why.", "model", "reason"),
    "load_wait_seconds": ("Time that requests waited for the model to load.", "model"),
    "completion_tokens": ("Tokens written, reasoning included.", "model"),
    "reasoning_tokens": ("Tokens of reasoning.", "model"),
    "audio_seconds": ("Seconds of recordings that were transcribed.", "model"),
    "characters": ("Characters that were spoken.", "model"),
}
_HISTOGRAMS = {
    "request_seconds": "From a request's arrival to its end.",
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "time_per_token_seconds": "A request's mean time for each token after the first.",
}
_GAUGES = {
    "requests_active": "Requests that the model is working on.",
    "requests_queued": "Requests that are admitted and wait.",
    "cache_capacity_tokens": "The size of the KV cache.",
    "cache_running_tokens": "Cached tokens that running requests hold.",
    "cache_parked_tokens": "Cached tokens that are kept for reuse, and given up when needed.",
    "memory_bytes": "What the model counts against the memory budget; 0 while it is unloaded.",
    "cache_hit_ratio": "Cached tokens over prompt tokens, since the server started.",
}
_ENGINE_COUNTERS = {
    "preemptions": "Sequences put back in the queue for lack of cache.",
    "draft_tokens": "Tokens that speculation guessed.",
    "draft_tokens_kept": "Guesses that were right, and saved a step.",
    "worker_restarts": "Times that the model's process died and was started again.",
}


class Metrics:
    def __init__(self, catalog: Catalog) -> None:
        self.registry = registry = CollectorRegistry()
        self._catalog = catalog
        self._families: dict[str, Counter | Histogram] = {}
        for name, (text, *labels) in _COUNTERS.items():
            self._families[name] = Counter(name, text, labels, "hearthgate", registry=registry)
        for name, text in _HISTOGRAMS.items():
            self._families[name] = Histogram(
                name, text, ["model"], "hearthgate", registry=registry, buckets=_SECONDS
            )
        # Looking a series up costs more than adding to it.
        self._series = cache(self._find_series)
        ProcessCollector(registry=registry)
        registry.register(self)

    def observe(self, context: RequestContext) -> None:
        self._series("requests", context.route, context.status).inc()
        if (work := context.work) is None:
            return
        self._series("model_requests", context.base_model, work.outcome).inc()
        for name, count in (
            ("prompt_tokens", work.usage.prompt_tokens),
            ("cached_tokens", work.usage.cached_tokens),
            ("completion_tokens", work.usage.completion_tokens),
            ("reasoning_tokens", work.reasoning_tokens),
            ("audio_seconds", work.usage.audio_seconds),
            ("characters", work.usage.characters),
            ("load_wait_seconds", context.load_seconds),
        ):
            self._series(name, context.base_model).inc(count)
        if work.precedent:
            cache = work.cache
            for name, label in (("cache_hits", cache.source), ("cache_misses", cache.miss)):
                if label:
                    self._series(name, context.base_model, label).inc()
        times = context.seconds, work.first_token_seconds, work.seconds_per_token
        for name, seconds in zip(_HISTOGRAMS, times, strict=True):
            if seconds is not None:
                self._series(name, context.base_model).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        readings = {name: self._read(model) for name, model in self._catalog.models.items()}
        for name, text in (_GAUGES | _ENGINE_COUNTERS).items():
            kind = GaugeMetricFamily if name in _GAUGES else CounterMetricFamily
            family = kind(f"hearthgate_{name}", text, labels=["model"])
            for model, reading in readings.items():
                family.add_metric([model], reading[name])
            yield family

    def _read(self, model: ManagedModel) -> dict[str, float]:
        prompt, cached = (
            next(iter(self._series(name, model.name).collect())).samples[0].value
            for name in ("prompt_tokens", "cached_tokens")
        )
        served, admitted = model.served, model.queue.total
        load = served.load if served else Load()
        return {
            "requests_active": min(load.active, admitted),
            "requests_queued": max(0, admitted - load.active),
            "cache_capacity_tokens": load.cache_capacity,
            "cache_running_tokens": load.cache_running,
            "cache_parked_tokens": load.cache_parked,
            "cache_hit_ratio": cached / prompt if prompt else 0.0,
            "preemptions": load.preemptions,
            "worker_restarts": model.restarts_before + (served.backend.restarts if served else 0),
            "memory_bytes": model.memory_bytes,
            "draft_tokens": load.drafted_tokens,
            "draft_tokens_kept": load.kept_drafts,
        }

    def _find_series(self, name: str, *labels: object) -> Any:
        return self._families[name].labels(*labels)
