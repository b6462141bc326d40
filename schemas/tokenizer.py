"""/tokenize, /detokenize and /tokenizer_info, as lm-eval uses them, and /apply-template."""

from typing import Self

from pydantic import BaseModel, Field, model_validator

from schemas.common import Items, RequestModel, TokenIds, refusal
from schemas.openai.chat import MAX_MESSAGES, ChatPrompt, Message

MAX_TOKENIZE_LENGTH = 2**21


class TokenizeRequest(RequestModel, ChatPrompt):
    model: str | None = Field(None, description="Default: the first model that generates.")
    prompt: str | None = Field(None, max_length=MAX_TOKENIZE_LENGTH)
    add_special_tokens: bool = Field(True, description="Applies to `prompt`.")
    messages: Items[Message] = Field([], max_length=MAX_MESSAGES)

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if (self.prompt is None) == (not self.messages):
            raise refusal("prompt", "Send either `prompt` or `messages`", "invalid_value")
        return self


class Tokens(BaseModel):
    tokens: list[int]
    count: int
    max_model_len: int


class DetokenizeRequest(RequestModel):
    model: str | None = None
    tokens: TokenIds = Field([], max_length=MAX_TOKENIZE_LENGTH)


class Text(BaseModel):
    prompt: str


class AppliedTemplate(Text):
    count: int = Field(description="Of tokens.")


class TokenizerInfo(BaseModel):
    model: str
    vocab_size: int
    model_max_length: int
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    chat_template: str | None
