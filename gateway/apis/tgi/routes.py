"""POST /generate and POST /generate_stream"""

import secrets
from typing import Any

from fastapi import Response

from gateway.apis.tgi import encode as tgi
from gateway.constraints.answer import text_constraint
from gateway.errors import APIError, renaming
from gateway.http.routing import new_router
from gateway.http.streaming import event_stream
from gateway.inference.attempt import Call, CurrentCall
from gateway.inference.generation import build_request, start
from gateway.inference.overflow import fit_texts
from gateway.inference.prompts import (
    check_characters,
    check_prompts,
    most_characters,
    tokenize_escaped,
    verbatim,
)
from schemas.openai.generation import GenerationRequest
from schemas.tgi import Generated, TGIParameters, TGIRequest

_NAMES = {"guided_json": "grammar", "guided_regex": "grammar", "max_tokens": "max_new_tokens"}

router = new_router("any key", errors="tgi")


@router.post("/generate", response_model=Generated)
async def generate(body: TGIRequest, call: CurrentCall) -> Response:
    return await _answer(body, call, stream=False)


@router.post("/generate_stream", response_class=Response)
async def generate_stream(body: TGIRequest, call: CurrentCall) -> Response:
    """Server-sent events, one for each token."""
    return await _answer(body, call, stream=True)


@router.post("/", include_in_schema=False)
async def generate_either_way(body: TGIRequest, call: CurrentCall) -> Response:
    response = await _answer(body, call, stream=body.stream)
    if body.stream:
        return response
    return Response(b"[%b]" % bytes(response.body), media_type="application/json")


async def _answer(body: TGIRequest, call: Call, *, stream: bool) -> Response:
    asked = body.parameters
    _check(asked, stream)
    model = await call.admit(asked.adapter_id or body.model, "generate")
    with_details = asked.details or asked.decoder_input_details
    with renaming(_NAMES):
        fields = GenerationRequest.model_validate(_translated(asked) | {"stream": stream})
        prompts, _ = fit_texts(model, fields, [await _read_prompt(call, body)])
        check_prompts(model.info, prompts, "inputs", reply=1)
        request = build_request(
            model,
            fields,
            prompts,
            logprobs=asked.top_n_tokens if stream or with_details or fields.n > 1 else None,
            score_prompt=asked.decoder_input_details,
            keep_stop=True,
        )
        constraint = await call.prepare(
            lambda: text_constraint(fields), is_simple=not asked.grammar
        )
        headers = await start(call, request, constraint)
    opening = body.inputs if asked.return_full_text else ""
    samples = [tgi.Sample(asked, fields.seed, opening) for _ in range(fields.n)]
    if stream:
        events = tgi.tokens(call, samples[0], with_details)
        return event_stream(events, call, headers, tgi.TGIFraming())
    reply = await tgi.whole(call, samples, with_details)
    return Response(reply.model_dump_json(), 200, headers, "application/json")


def _check(asked: TGIParameters, stream: bool) -> None:
    if stream and (asked.best_of > 1 or asked.decoder_input_details):
        raise APIError("`best_of` and `decoder_input_details` are not for streams.")
    if asked.best_of > 1 and not asked.samples:
        raise APIError("`best_of` needs sampling: set `do_sample`.", param="best_of")


def _translated(asked: TGIParameters) -> dict[str, Any]:
    """Every field is given, since TGI ignores a model's own sampling defaults."""
    same = {"top_k", "top_p", "stop", "frequency_penalty", "repetition_penalty"}
    fields = asked.model_dump(include=same) | {"model": "", "n": asked.best_of, "min_p": 0}
    fields |= {"max_tokens": asked.max_new_tokens, "temperature": asked.samples * asked.temperature}
    if asked.samples:
        # The details say which seed gives the reply again.
        fields["seed"] = secrets.randbits(53) if asked.seed is None else asked.seed
    if (grammar := asked.grammar) and grammar.type == "regex":
        fields["guided_regex"] = grammar.value
    elif grammar:
        schema = grammar.value
        if grammar.type == "json_schema" and isinstance(schema, dict):
            schema = schema.get("schema", schema)
        fields["guided_json"] = schema
    return fields


async def _read_prompt(call: Call, body: TGIRequest) -> list[int]:
    info, most = call.model.info, body.parameters.truncate
    text = body.inputs[-most_characters(info) :] if most else body.inputs
    check_characters(info, len(text), "inputs")
    [tokens] = await tokenize_escaped(call, verbatim, [text])
    return tokens[-most:] if most else tokens
