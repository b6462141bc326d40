"""/admin/keys"""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints

BudgetPeriod = Literal["total", "day", "month"]
# The end of the year 9999.
LAST_SECOND = 253_402_300_799


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("It may have no control characters")
    return text


def _words(most: int) -> StringConstraints:
    return StringConstraints(strip_whitespace=True, min_length=1, max_length=most)


Name = Annotated[str, _words(100), AfterValidator(_printable)]
ModelName = Annotated[str, _words(1024), AfterValidator(_printable)]
Limit = Annotated[int, Field(ge=1, le=10**15, strict=True)]


class KeyTerms(BaseModel):
    """What a key may do. Null is no limit. In a change, an absent field stays as it is."""

    # A misspelt limit must not make an unlimited key.
    model_config = ConfigDict(extra="forbid")

    admin: bool = False
    models: list[ModelName] | None = Field(
        None, min_length=1, max_length=1000, description="Ids or aliases."
    )
    rpm: Limit | None = Field(None, description="Requests per minute.")
    tpm: Limit | None = Field(None, description="Prompt and completion tokens per minute.")
    concurrency: Limit | None = Field(None, description="Requests at once.")
    budget: Limit | None = Field(None, description="Tokens per `budget_period`.")
    budget_period: BudgetPeriod = "total"
    expires_at: int | None = Field(None, ge=0, le=LAST_SECOND, description="Unix seconds.")
    name: Name | None = None


class NewKey(KeyTerms):
    name: Name


class Key(NewKey):
    id: str
    hint: str = Field("", description="The first characters of the secret.")
    created_at: int = 0
    revoked_at: int | None = None

    def status(self, now: float) -> Literal["active", "expired", "revoked"]:
        if self.revoked_at is not None:
            return "revoked"
        return "expired" if self.expires_at is not None and self.expires_at <= now else "active"


class CreatedKey(Key):
    key: str = Field(description="The secret. It is never shown again.")


class KeyList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Key]
    has_server_key: bool = Field(False, description="It has an `api_key`, which is an admin too.")
