"""A route that reaches a model: from a body's bytes, through the service, to a reply."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from gateway.constraints import budget
from gateway.errors import validated
from gateway.http.replies import Reply, Sendable, Whole
from gateway.inference.attempt import Attempt
from gateway.inference.context import RequestContext
from gateway.inference.parsing import parse_json
from gateway.inference.service import InferenceService

Handler = Callable[[Any, Attempt], Awaitable[Reply]]
# From the `model` that a body has, if any, to one that should answer in its place, if any.
StandIn = Callable[[Attempt, object], Awaitable[str | None]]


@dataclass(frozen=True)
class Endpoint:
    path: str
    wire_type: type[BaseModel]
    handler: Handler
    # Under OpenTelemetry's name. A route with none makes no span.
    operation: str | None
    # Answers for an upstream in the handler's place, from the body as it came.
    passthrough: Handler | None
    # A body that has or asks for token ids has no fallback: they mean nothing to another model.
    has_token_ids: Callable[[dict[str, Any]], bool]
    stand_in: StandIn | None = None
    # For a body that is a form with a file: the setting that has the most megabytes for that.
    upload_limit: str | None = None

    async def answer(
        self, service: InferenceService, context: RequestContext, data: bytes | dict[str, Any]
    ) -> Sendable:
        """`data` is JSON, or the fields of a form."""
        context.route, context.operation = self.path, self.operation
        attempt = service.attempt(context)
        fields = data if isinstance(data, dict) else await attempt.prepare(lambda: parse_json(data))
        name = fields.get("model") if isinstance(fields, dict) else None
        if self.stand_in and isinstance(fields, dict):
            name = fields["model"] = await self.stand_in(attempt, name) or name
        if not isinstance(name, str) or self.has_token_ids(fields):
            return await self._try(attempt, fields, name)
        return await service.with_fallbacks(
            attempt, name, lambda each, name: self._try(each, fields | {"model": name}, name)
        )

    async def _try(self, attempt: Attempt, fields: Any, name: object) -> Sendable:
        if self.passthrough and isinstance(name, str) and attempt.is_upstream(name):
            reply = await self.passthrough(fields, attempt)
        else:
            body = await attempt.prepare(lambda: validated(self.wire_type, fields, budget.check))
            reply = await self.handler(body, attempt)
        return Whole(reply.model_dump_json()) if isinstance(reply, BaseModel) else reply
