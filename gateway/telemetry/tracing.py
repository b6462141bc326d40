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
from starlette.datastructures import Headers

from backends.base import Generate
from gateway.inference.context import RequestContext, Work
from schemas.tgi import TGI_PATHS

_OPERATIONS = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "text_completion",
    "/v1/responses": "chat",
    **dict.fromkeys(TGI_PATHS, "text_completion"),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank"), "rerank"),
    "/v1/decisions": "decisions",
    "/v1/embeddings": "embeddings",
}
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

    def observe(self, visit: RequestContext) -> None:
        """The span is made afterwards, so that tracing holds up no reply."""
        if visit.route not in _OPERATIONS or visit.scope["method"] != "POST":
            return
        span = self._tracer.start_span(
            f"{_OPERATIONS[visit.route]} {visit.asked_model or ''}".strip(),
            TraceContextTextMapPropagator().extract(Headers(scope=visit.scope)),
            SpanKind.SERVER,
            {name: value for name, value in _attributes(visit).items() if value is not None},
            start_time=time.time_ns() - int(visit.seconds * 1e9),
        )
        if visit.error:
            span.set_status(StatusCode.ERROR)
        span.end()


def _attributes(visit: RequestContext) -> dict[str, Any]:
    attributes = {
        "gen_ai.operation.name": _OPERATIONS[visit.route],
        "gen_ai.provider.name": "hearthgate",
        "gen_ai.request.model": visit.asked_model,
        "gen_ai.response.model": visit.model,
        "http.request.method": visit.scope["method"],
        "http.route": visit.route,
        "http.response.status_code": visit.status,
        "error.type": visit.error,
        "hearthgate.request_id": visit.id,
        "hearthgate.key": visit.account and visit.account.key.name,
    }
    if work := visit.work:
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
        "gen_ai.response.id": work.reply_id,
        "gen_ai.response.finish_reasons": [each for _, each in sorted(work.finish_reasons.items())],
        "gen_ai.response.time_to_first_chunk": work.first_token_seconds if request.stream else None,
        "gen_ai.usage.output_tokens": work.usage.completion_tokens,
        "gen_ai.usage.cache_read.input_tokens": work.usage.cached_tokens,
        "gen_ai.usage.reasoning.output_tokens": work.reasoning_tokens,
    }
