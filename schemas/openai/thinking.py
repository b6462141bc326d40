"""The fields that limit a model's thinking, under the names that other servers give them."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field

from schemas.common import RequestModel
from schemas.sampling import OptionalLimit

MAX_CLOSING_WORDS = 1024

ReasoningCut = Annotated[
    Literal["budget", "token_limit", "loop"],
    Field(description="Why the server closed the model's thought, if it did."),
]
# Some clients send a switch or a word under the same names.
_ONLY_AN_OBJECT = BeforeValidator(lambda value: value if isinstance(value, dict) else None)


class ThinkingBudget(RequestModel):
    budget_tokens: OptionalLimit = None


class ReasoningBudget(RequestModel):
    max_tokens: OptionalLimit = None


class ThinkingFields(BaseModel):
    """Of several budgets, the first here counts."""

    thinking_token_budget: OptionalLimit = Field(None, description="The most tokens of a thought.")
    reasoning_budget_tokens: OptionalLimit = None
    thinking_budget_tokens: OptionalLimit = None
    thinking_budget: OptionalLimit = None
    thinking: Annotated[ThinkingBudget | None, _ONLY_AN_OBJECT] = None
    reasoning: Annotated[ReasoningBudget | None, _ONLY_AN_OBJECT] = None
    reasoning_budget_message: str = Field(
        "", max_length=MAX_CLOSING_WORDS, description="The last words of a thought that is cut."
    )
    keep_answer_room: bool | None = Field(None, description="Close a thought in time to answer.")
    loop_guard: bool | None = Field(None, description="Close a thought that is looping.")
