"""Refuses the prompts that a model cannot take."""

from collections.abc import Collection, Sequence

from backends.base import ModelInfo
from backends.escaping import Escaper
from gateway.errors import ContextError, GatewayError

# Text that is shorter than this is always tokenised, so that its count is exact.
ALWAYS_READ_CHARACTERS = 2**18

# For raw prompts, whose author writes the control tokens on purpose.
verbatim = Escaper().escape


def most_characters(info: ModelInfo) -> int:
    return max(ALWAYS_READ_CHARACTERS, info.context * info.vocabulary.longest_token)


def check_characters(info: ModelInfo, length: int, param: str) -> None:
    """Refuse text that cannot fit without spending seconds to count it."""
    if length > most_characters(info):
        raise too_long(info, -(-length // info.vocabulary.longest_token), param, "at least ")


def check_prompts(
    info: ModelInfo, prompts: Sequence[list[int]], param: str, reply: int, has_images: bool = False
) -> None:
    """`reply` is how many tokens of the context must be left over. Images have negative ids."""
    for index, tokens in enumerate(prompts):
        name = param if len(prompts) == 1 else f"{param}[{index}]"
        if not tokens:
            raise empty_prompt(name)
        if len(tokens) + reply > info.context:
            raise too_long(info, len(tokens), name)
        check_token_ids(info, [max(0, *tokens)] if has_images else tokens, name)


def check_token_ids(info: ModelInfo, tokens: Collection[int], param: str) -> None:
    size = info.vocabulary.size
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < size:
            message = f"`{param}` has the token id {token}; this model's run from 0 to {size - 1}."
            raise GatewayError(message, param=param)


def empty_prompt(param: str) -> GatewayError:
    return GatewayError(f"`{param}` is empty; the model needs at least one token.", param=param)


def too_long(info: ModelInfo, tokens: int, param: str, qualifier: str = "") -> ContextError:
    # LangChain recognises an overflow by "prompt is too long" and "exceeds the context window".
    if info.capabilities == {"embed"}:
        need, advice = "", 'Split it, or set `overflow = "truncate"` for the model'
    else:
        need, advice = " with a reply", "Shorten it, or raise the model's `context` setting"
    message = (
        f"The prompt is too long: `{param}` has {qualifier}{tokens} tokens, which{need} exceeds "
        f"the context window of {info.context} tokens. {advice}."
    )
    return ContextError(message, param, tokens, info.context)
