"""A span for each use of a model, under OpenTelemetry's GenAI conventions."""

import os
import time
from importlib.metadata import version
from typing import Any

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from backends.base import Generate
from gateway.inference.context import RequestContext, Work

_SAMPLING = ("temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty")


class Tracing:
    def __init__(self, endpoint: str) -> None:
        name = os.environ.get("OTEL_SERVICE_NAME") or "hearthgate"
        service = {"service.name": name, "service.version": version("hearthgate")}
        # It sends what is left when the process exits.
        provider = TracerProvider(resource=Resource.create(service))
        url = endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
        self._tracer = provider.get_tracer("hearthgate")

    def observe(self, context: RequestContext) -> None:
        """The span is made afterwards, so that tracing holds up no reply."""
        if context.operation is None:
            return
        headers = {name.decode(): value.decode("latin-1") for name, value in context.headers}
        span = self._tracer.start_span(
            f"{context.operation} {context.asked_model or ''}".strip(),
            TraceContextTextMapPropagator().extract(headers),
            SpanKind.SERVER,
            {name: value for name, value in _attributes(context).items() if value is not None},
            start_time=time.time_ns() - int(context.seconds * 1e9),
        )
        if context.error:
            span.set_status(StatusCode.ERROR)
        span.end()


def _attributes(context: RequestContext) -> dict[str, Any]:
    attributes = {
        "gen_ai.operation.name": context.operation,
        "gen_ai.provider.name": "hearthgate",
        "gen_ai.request.model": context.asked_model,
        "gen_ai.response.model": context.model,
        "gen_ai.response.id": context.reply_id,
        "http.request.method": context.method,
        "http.route": context.route,
        "http.response.status_code": context.status,
        "error.type": context.error,
        "hearthgate.request_id": context.id,
        "hearthgate.key": context.account and context.account.key.name,
    }
    if work := context.work:
        attributes["hearthgate.outcome"] = work.outcome
        attributes["gen_ai.usage.input_tokens"] = work.usage.prompt_tokens
        if isinstance(work.request, Generate):
            attributes |= _of_generation(work, work.request)
    return attributes


def _of_generation(work: Work, request: Generate) -> dict[str, Any]:
    return {f"gen_ai.request.{name}": getattr(request.sampling, name) for name in _SAMPLING} | {
        "gen_ai.request.max_tokens": request.max_tokens,
        "gen_ai.request.choice.count": request.n,
        "gen_ai.request.stream": request.stream,
        "gen_ai.response.finish_reasons": [each for _, each in sorted(work.finish_reasons.items())],
        "gen_ai.response.time_to_first_chunk": work.first_token_seconds if request.stream else None,
        "gen_ai.usage.output_tokens": work.usage.completion_tokens,
        "gen_ai.usage.cache_read.input_tokens": work.usage.cached_tokens,
        "gen_ai.usage.reasoning.output_tokens": work.reasoning_tokens,
    }
