"""What the generating routes share: from a body and its prompts to a running job."""

from dataclasses import replace
from typing import Any

from starlette.responses import Response

from backends.base import Generate, Grammar, Sampling
from backends.errors import BackendError
from gateway.apis.openai.replies import Reply
from gateway.constraints.builder import Constraint
from gateway.errors import APIError
from gateway.http.streaming import event_stream
from gateway.inference.attempt import Call
from gateway.inference.overflow import anchor_for
from gateway.inference.prompts import check_token_ids
from gateway.models.served import ServedModel
from schemas.openai.generation import GenerationRequest, SamplingFields

UNENFORCED_HEADER = "x-unenforced-keywords"
# A sliding context would not end a reply, whatever `max_tokens` is.
LONGEST_REPLY = 2**20
_SAMPLING_FIELDS = set(SamplingFields.model_fields)


def build_request(
    model: ServedModel, body: GenerationRequest, prompts: list[list[int]], **options: Any
) -> Generate:
    check_token_ids(model.info, body.logit_bias, "logit_bias")
    check_token_ids(model.info, body.stop_token_ids, "stop_token_ids")
    sampling: dict[str, Any] = (
        model.info.sampling_defaults
        | model.settings.defaults.model_dump(exclude_none=True)
        | body.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
    )
    max_tokens, slides = sampling.pop("max_tokens", None), model.settings.overflow == "shift"
    return Generate(
        prompts,
        max_tokens=max_tokens and min(max_tokens, max(LONGEST_REPLY, model.info.context)),
        anchor=anchor_for(model, prompts) if slides else None,
        sampling=Sampling(**sampling, logit_bias=body.logit_bias, seed=body.seed),
        n=body.n,
        stop=list(body.stop),
        stop_tokens=body.stop_token_ids,
        ignore_eos=body.ignore_eos,
        stream=body.stream,
        **options,
    )


async def start(call: Call, request: Generate, constraint: Constraint | None) -> dict[str, str]:
    """Returns the headers for its reply."""
    headers = {}
    if constraint is not None:
        request = replace(request, grammar=constraint.source, markers=call.model.chat.markers)
        await _compile(call, constraint, request.markers)
        if constraint.unenforced:
            headers[UNENFORCED_HEADER] = ", ".join(sorted(constraint.unenforced))
    await call.start(request)
    return headers


async def respond(
    call: Call, body: GenerationRequest, reply: Reply, headers: dict[str, str]
) -> Response:
    if not body.stream:
        return Response((await reply.whole()).model_dump_json(), 200, headers, "application/json")
    chunks = reply.chunks(call.settings.heartbeat_seconds, body.stream_options.include_usage)
    return event_stream(chunks, call, headers)


async def _compile(call: Call, constraint: Constraint, markers: tuple[str, ...]) -> None:
    """Before any header is sent, so that a bad grammar is a 400."""
    try:
        await call.ask(Grammar(constraint.source, markers, call.scope))
    except BackendError as error:
        if call.model.backend.state != "ready":
            raise
        message = f"`{constraint.param}` cannot be enforced: {error}"
        raise APIError(message, param=constraint.param, code="invalid_grammar") from error
