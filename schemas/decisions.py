"""POST /v1/decisions and GET /v1/decisions/presets"""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictStr, model_validator

from schemas.common import (
    InputTokensDetails,
    Items,
    Omitted,
    OutputTokensDetails,
    RequestModel,
    Timings,
    UserFields,
    expecting,
    refusal,
)
from schemas.decision_input import Input, TextParts, require

MAX_QUESTIONS = 400
MAX_CHOICES = 255
# In characters, of a question's name and of an answer. Descriptions are limited by the context.
MAX_NAME = 1024

Value = Annotated[
    Annotated[StrictStr, Field(max_length=MAX_NAME)] | StrictBool,
    expecting(f"a boolean, or a string of up to {MAX_NAME} characters"),
]


class Choice(RequestModel):
    value: Value
    description: str = ""


class Level(RequestModel):
    label: str = Field(max_length=MAX_NAME)
    description: str = ""


class Question(RequestModel):
    type: Literal["predicate", "choice", "score"]
    instructions: TextParts
    name: str | None = Field(None, max_length=MAX_NAME, description="The model reads it too.")
    choices: Items[Choice] = Field([], min_length=2, max_length=MAX_CHOICES)
    levels: Items[Level] = Field([], min_length=2, max_length=MAX_CHOICES)

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        require(self, {"predicate": [], "choice": ["choices"], "score": ["levels"]}[self.type])
        return self


class DecisionRequest(RequestModel, UserFields):
    model: str
    input: Input
    questions: Items[Question] = Field([], max_length=MAX_QUESTIONS)
    schema_: dict[str, Any] | None = Field(
        None, alias="schema", description="In place of `questions`: booleans and enums."
    )
    temperature: float = Field(1, ge=0, le=100, description="Reshapes the probabilities.")
    cutoff: float = Field(
        0.05,
        ge=0,
        le=0.25,
        description="Among more than 16 choices, one that is less likely than this times the "
        "likeliest is not read to its end. 0 reads all, as a temperature above 1 does.",
    )

    @model_validator(mode="after")
    def _asks_one_way(self) -> Self:
        if self.schema_ is None:
            require(self, ["questions"])
        elif self.questions:
            raise refusal("schema", "Send this or `questions`, not both", "invalid_value")
        return self


class _Answer(BaseModel):
    name: str | None
    allowed_probability: float = Field(
        description="How much of the model's probability fell on the allowed answers at all."
    )


class PredicateAnswer(_Answer):
    type: Literal["predicate"] = "predicate"
    probability: float


class ChoiceProbability(BaseModel):
    value: str | bool
    is_json: Omitted[bool] = Field(None, description="`value` spells a schema's number or null.")
    probability: float
    is_estimate: Omitted[bool] = Field(None, description="Only the choice's opening was read.")


class ChoiceAnswer(_Answer):
    type: Literal["choice"] = "choice"
    choice: str | bool
    confidence: float = Field(description="The probability of `choice`.")
    probabilities: list[ChoiceProbability]


class LevelProbability(BaseModel):
    label: str
    value: int
    probability: float


class ScoreAnswer(_Answer):
    type: Literal["score"] = "score"
    score: float = Field(description="The mean level, counted from 0.")
    confidence: float = Field(description="The probability of the likeliest level.")
    probabilities: list[LevelProbability]


Answer = PredicateAnswer | ChoiceAnswer | ScoreAnswer


class DecisionUsage(BaseModel):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int = 0
    output_tokens_details: OutputTokensDetails = OutputTokensDetails()
    total_tokens: int


class Decision(BaseModel):
    model: str
    answers: list[Answer]
    parsed: Omitted[dict[str, Any]] = Field(None, description="For `schema`: the typed object.")
    usage: DecisionUsage
    timings: Timings


class Preset(BaseModel):
    model_config = ConfigDict(extra="forbid", serialize_by_alias=True)

    name: str = Field(min_length=1, max_length=200)
    input: str
    schema_: dict[str, Any] = Field(alias="schema")


class SkippedPreset(BaseModel):
    file: str
    reason: str


class PresetList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Preset]
    skipped: list[SkippedPreset]
