"""POST /tokenize, POST /detokenize, POST /apply-template and GET /tokenizer_info"""

from itertools import groupby

from backends.base import Detokenize
from gateway.apis.openai.chat.decode import decode_chat, decode_prompt, names_for
from gateway.chat.conversation import Conversation
from gateway.chat.plan import plan_chat
from gateway.chat.prompt import ChatFormat
from gateway.errors import GatewayError, renaming
from gateway.http.routing import CurrentAttempt, Router
from gateway.inference.images.local import PromptImages
from gateway.inference.local import LocalExecutor
from gateway.inference.overflow import fit_chat
from gateway.inference.prompts import check_token_ids, verbatim
from schemas.openai.chat import ChatRequest
from schemas.tokenizer import (
    MAX_TOKENIZE_LENGTH,
    AppliedTemplate,
    DetokenizeRequest,
    Text,
    TokenizeRequest,
    TokenizerInfo,
    Tokens,
)

router = Router("any key")


@router.inference("/tokenize", None, has_token_ids=lambda _: True)
async def tokenize_text(body: TokenizeRequest, attempt: CurrentAttempt) -> Tokens:
    """The ids that a completion's `prompt`, or a chat's `messages`, would become."""
    executor = await LocalExecutor.admit(attempt, body.model)
    model = executor.model
    if body.prompt is not None:
        adds = body.add_special_tokens
        [tokens] = await executor.tokenize([body.prompt], verbatim, add_special=adds)
    else:
        conversation = await attempt.prepare(lambda: decode_prompt(body))
        images = PromptImages(executor)
        conversation.messages = await images.with_marks(conversation.messages)
        with renaming(names_for(body)):
            text = await attempt.prepare(lambda: _render(model.chat, conversation), is_simple=False)
        tokens, _ = await images.tokenize(text)
    return Tokens(tokens=tokens, count=len(tokens), max_model_len=model.info.context)


@router.inference("/detokenize", None, has_token_ids=lambda _: True)
async def detokenize(body: DetokenizeRequest, attempt: CurrentAttempt) -> Text:
    executor = await LocalExecutor.admit(attempt, body.model)
    check_token_ids(executor.model.info, body.tokens, "tokens")
    return Text(prompt=(await executor.ask(Detokenize([body.tokens]))).texts[0])


@router.inference("/apply-template", None)
async def apply_template(body: ChatRequest, attempt: CurrentAttempt) -> AppliedTemplate:
    """The prompt that the model gets for this chat completion, without any turns that overflow."""
    conversation = await attempt.prepare(lambda: decode_chat(body))
    executor = await LocalExecutor.admit(attempt, body.model, "generate")
    with renaming(names_for(body)):
        tokens = (await fit_chat(executor, conversation)).tokens
    # An image's tokens have negative ids, and no text.
    runs = [list(run) for _, run in groupby(tokens, lambda token: token < 0)]
    texts = iter((await executor.ask(Detokenize([run for run in runs if run[0] >= 0]))).texts)
    parts = (next(texts) if run[0] >= 0 else f"[{len(run)} image tokens]" for run in runs)
    return AppliedTemplate(prompt="".join(parts), count=len(tokens))


@router.get("/tokenizer_info")
async def tokenizer_info(attempt: CurrentAttempt, model: str | None = None) -> TokenizerInfo:
    served = (await LocalExecutor.admit(attempt, model)).model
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


def _render(chat: ChatFormat, conversation: Conversation) -> str:
    text = plan_chat(chat, conversation).prompt
    if len(text) > MAX_TOKENIZE_LENGTH:
        raise GatewayError(f"The chat has over {MAX_TOKENIZE_LENGTH} characters.", param="messages")
    return text
