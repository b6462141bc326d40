"""POST /tokenize, POST /detokenize and GET /tokenizer_info"""

import asyncio

from backends.base import Detokenize
from gateway.chat.plan import plan_chat
from gateway.errors import APIError
from gateway.http.routing import new_router
from gateway.inference.attempt import CurrentCall
from gateway.inference.prompts import check_token_ids, tokenize, verbatim
from schemas.tokenizer import (
    MAX_TOKENIZE_LENGTH,
    DetokenizeRequest,
    Text,
    TokenizeRequest,
    TokenizerInfo,
    Tokens,
)

router = new_router("any key")


@router.post("/tokenize")
async def tokenize_text(body: TokenizeRequest, call: CurrentCall) -> Tokens:
    """The ids that a completion's `prompt`, or a chat's `messages`, would become."""
    model = await call.admit(body.model)
    if body.prompt is not None:
        [tokens] = await tokenize(
            call, [verbatim(body.prompt)], add_special=body.add_special_tokens
        )
    else:
        opens = body.add_generation_prompt
        text = (await asyncio.to_thread(plan_chat, model.chat, body, open_reply=opens)).prompt
        if len(text) > MAX_TOKENIZE_LENGTH:
            raise APIError(f"The chat has over {MAX_TOKENIZE_LENGTH} characters.", param="messages")
        [tokens] = await tokenize(call, [text], add_special=False)
    return Tokens(tokens=tokens, count=len(tokens), max_model_len=model.info.context)


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, call: CurrentCall) -> Text:
    check_token_ids((await call.admit(body.model)).info, body.tokens, "tokens")
    return Text(prompt=(await call.ask(Detokenize([body.tokens]))).texts[0])


@router.get("/tokenizer_info")
async def tokenizer_info(call: CurrentCall, model: str | None = None) -> TokenizerInfo:
    served = await call.admit(model)
    named = served.info.vocabulary.named_tokens
    return TokenizerInfo(
        model=served.name,
        vocab_size=served.info.vocabulary.size,
        model_max_length=served.info.context,
        bos_token=named.get("bos_token"),
        eos_token=named.get("eos_token"),
        pad_token=named.get("pad_token"),
        chat_template=served.chat.source,
    )
