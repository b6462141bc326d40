"""Answers a batch's line with the decoder and the encoder that a live request has."""

from gateway.apis.openai import api
from gateway.apis.openai.errors import word_error
from gateway.errors import as_gateway_error
from gateway.http.errors import status_of
from gateway.http.replies import Whole
from gateway.inference.context import RequestContext
from gateway.inference.service import InferenceService

_ENDPOINTS = {each.path: each for router in api.routers for each in router.endpoints}


async def answer_line(service: InferenceService, context: RequestContext, data: bytes) -> str:
    """Returns the reply's JSON, and leaves its status and any error in the context."""
    try:
        reply = await _ENDPOINTS[context.path].answer(service, context, data)
        assert isinstance(reply, Whole)
        text = reply.body if isinstance(reply.body, str) else "".join([p async for p in reply.body])
    except Exception as failure:
        error = as_gateway_error(failure)
        context.status, body = word_error(error, status_of(error))
        context.error = error.code
        return body.model_dump_json()
    context.status = 200
    return text
