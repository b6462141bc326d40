"""POST /v1/completions"""

from gateway.apis.openai.completions.encode import CompletionEncoder
from gateway.apis.openai.constraints import decode_output
from gateway.apis.openai.passthrough import has_token_ids, passed_to
from gateway.apis.openai.replies import encode_reply
from gateway.apis.sampling import decode_settings
from gateway.http.replies import Reply
from gateway.http.routing import CurrentAttempt, Router, also_streams
from gateway.inference.completion import TextRequest, complete
from schemas.common import as_batch
from schemas.openai.completions import Completion, CompletionRequest

router = Router("any key")


@router.inference(
    "/v1/completions",
    "text_completion",
    passthrough=passed_to("/completions", "generate"),
    has_token_ids=has_token_ids,
    response_model=Completion,
    responses=also_streams("Completion"),
)
async def create_completion(body: CompletionRequest, attempt: CurrentAttempt) -> Reply:
    asked = TextRequest(
        prompts=as_batch(body.prompt),
        settings=decode_settings(body, body.logprobs),
        output=decode_output(body),
        suffix=body.suffix,
        echo=body.echo,
        score_prompt=body.echo and body.logprobs is not None,
    )
    generation = await complete(attempt, body.model, asked, body.end_user)
    encoder = CompletionEncoder(generation.choices, body.logprobs is not None)
    return await encode_reply(body, generation, encoder, attempt)
