"""POST /generate and POST /generate_stream"""

from fastapi import Response

from gateway.apis.tgi.decode import NAMES, decode_request
from gateway.apis.tgi.encode import FRAMING, Sample, encode_stream, encode_whole, heartbeat
from gateway.errors import renaming
from gateway.http.replies import Reply, Stream, Whole, headers_for
from gateway.http.routing import CurrentAttempt, Router
from gateway.inference.attempt import Attempt
from gateway.inference.completion import complete
from schemas.tgi import Generated, TGIError, TGIRequest

router = Router("any key", errors=TGIError)


@router.inference("/generate", "text_completion", response_model=Generated)
async def generate(body: TGIRequest, attempt: CurrentAttempt) -> Reply:
    return await _answer(body, attempt, stream=False)


@router.inference(
    "/generate_stream", "text_completion", response_model=None, response_class=Response
)
async def generate_stream(body: TGIRequest, attempt: CurrentAttempt) -> Reply:
    """Server-sent events, one for each token."""
    return await _answer(body, attempt, stream=True)


@router.inference("/", "text_completion", response_model=None, include_in_schema=False)
async def generate_either_way(body: TGIRequest, attempt: CurrentAttempt) -> Reply:
    """InferenceClient posts to the bare address, and expects a list."""
    reply = await _answer(body, attempt, stream=body.stream)
    return reply if isinstance(reply, Stream) else Whole(f"[{reply.body}]", reply.headers)


async def _answer(body: TGIRequest, attempt: Attempt, *, stream: bool) -> Whole | Stream:
    asked = body.parameters
    with renaming(NAMES):
        request = decode_request(body, stream)
        generation = await complete(attempt, asked.adapter_id or body.model, request)
    opening, headers = body.inputs if asked.return_full_text else "", headers_for(generation)
    samples = [Sample(asked, request.settings.seed, opening) for _ in range(generation.choices)]
    if stream:
        return Stream(encode_stream(generation, samples[0], asked), FRAMING, headers, heartbeat)
    return Whole((await encode_whole(generation, samples, asked)).model_dump_json(), headers)
