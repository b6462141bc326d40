"""What every request and reply shares."""

from typing import Annotated, Any, ClassVar, Generic, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import PydanticCustomError

T = TypeVar("T")
MAX_USER_LENGTH = 512

# A reply field that is left out, rather than null, when it has no value.
Omitted = Annotated[T | None, Field(exclude_if=lambda value: value is None)]
# Stops at the first bad item: a million of them would otherwise make a million errors.
Items = Annotated[list[T], Field(fail_fast=True)]
TokenIds = Items[StrictInt]


def expecting(description: str) -> WrapValidator:
    """One plain error for a union, in place of one for each of its members."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError("shape", f"Input should be {description}") from None

    return WrapValidator(validate)


TextsOrTokens = Annotated[
    str | Items[str] | TokenIds | Items[TokenIds],
    expecting("a string, a list of strings, a list of token ids, or a list of such lists"),
]


def as_batch(value: str | list[str] | list[int] | list[list[int]]) -> list[Any]:
    """A list of strings, or a list of token lists."""
    return [value] if isinstance(value, str) or isinstance(value[0], int) else value


def refusal(param: str, reason: str, code: str = "unsupported_parameter") -> PydanticCustomError:
    context = {"param": param, "code": code, "reason": reason}
    return PydanticCustomError("refusal", "{reason}", context)


class RequestModel(BaseModel):
    """Null, an empty list and an unknown field all count as absent."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    # Fields that we know and cannot honour: the reason, then the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any, info: ValidationInfo) -> Any:
        if callable(info.context):
            info.context()
        if not isinstance(data, dict):
            return data
        given = {name: value for name, value in data.items() if value not in (None, [])}
        for name, (reason, *harmless) in cls.unsupported.items():
            if name in given and given[name] not in harmless:
                raise refusal(name, f"Not supported, as {reason}. Leave it out")
        return given


Detail = Literal["auto", "low", "high", "original"]


class ImageFields(RequestModel):
    """Of a part of the type `input_image`."""

    image_url: str | None = Field(None, description="A data URL, or an http or https address.")
    file_id: str | None = Field(None, max_length=200)
    detail: Detail = "auto"


class UserFields(BaseModel):
    """For whom a key's holder is calling, which goes in the ledger."""

    user: str = Field("", max_length=MAX_USER_LENGTH)
    safety_identifier: str = Field("", max_length=MAX_USER_LENGTH)

    @property
    def end_user(self) -> str:
        return self.user or self.safety_identifier


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(BaseModel):
    error: ErrorDetail


CacheMiss = Literal["new", "evicted", "parted"]


class Parting(BaseModel):
    """Where a prompt first differs from the nearest of its key's earlier ones. Counts from 0."""

    token: int
    tool: Omitted[int] = None
    message: Omitted[int] = None
    role: Omitted[str] = None
    character: Omitted[int] = Field(None, description="Within the message's text.")
    image: Omitted[int] = Field(None, description="Among the message's images.")


class CacheReport(BaseModel):
    source: Literal["live", "memory", "disk"] | None = Field(
        None, description="Where the cached tokens came from, if there were any."
    )
    miss: CacheMiss | None = Field(None, description="Why the other tokens had to be read.")
    parted_at: Omitted[Parting] = None


class Timings(BaseModel):
    # Responses stored by an earlier release lack the fields that can be left out.
    total_ms: Omitted[float] = Field(None, description="From the request's arrival to its end.")
    load_ms: Omitted[float] = Field(None, description="Waiting for the model or adapter to load.")
    prepare_ms: Omitted[float] = Field(
        None, description="Reading the body, admission, templating, tokenising and grammars."
    )
    queue_ms: float
    prompt_ms: float
    generation_ms: float
    forward_passes: int = Field(description="Those that it had tokens in, alone or not.")
    tokens_per_second: float = Field(description="Tokens after the first, over `generation_ms`.")
    cache: Omitted[CacheReport] = None


class Dropped(BaseModel):
    """What did not fit in the context."""

    messages: int = 0
    tokens: int | None = Field(0, description="Null if the prompt was too long to count.")


Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16, fail_fast=True),
]


class PageQuery(BaseModel):
    after: str | None = Field(None, max_length=200, description="The last id of the page before.")
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


class Page(BaseModel, Generic[T]):
    object: Literal["list"] = "list"
    data: list[T]
    first_id: str
    last_id: str
    has_more: bool

    @classmethod
    def of(cls, items: list[Any], limit: int) -> Self:
        """`items` has one more than `limit` if more follow."""
        data = items[:limit]
        first, last = (data[0].id, data[-1].id) if data else ("", "")
        return cls(data=data, first_id=first, last_id=last, has_more=len(items) > limit)


class Deleted(BaseModel):
    id: str
    object: str
    deleted: bool = True


class InputTokensDetails(BaseModel):
    cached_tokens: int = 0
    cache_write_tokens: int = 0


class OutputTokensDetails(BaseModel):
    reasoning_tokens: int = 0


class TokenUsage(BaseModel):
    """As the newer APIs name it."""

    input_tokens: int = 0
    input_tokens_details: InputTokensDetails = InputTokensDetails()
    output_tokens: int = 0
    output_tokens_details: OutputTokensDetails = OutputTokensDetails()
    total_tokens: int = 0
    estimated: Omitted[bool] = Field(None, description="True if an upstream reported none.")

    @classmethod
    def of(cls, usage: dict[str, Any]) -> Self:
        """From a `usage` object under either the newer or the older names."""
        renamed = {
            name.replace("prompt_", "input_").replace("completion_", "output_"): value
            for name, value in usage.items()
        }
        return cls.model_validate(_without_nulls(renamed))


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    return value
