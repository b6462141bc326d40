"""Tools, and the changes to them in the middle of a conversation."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from schemas.common import RequestModel, refusal
from schemas.openai.tools import ToolName


class ToolDefinition(RequestModel):
    type: str = Field(
        "custom", pattern=r"^[A-Za-z0-9_.-]{1,64}$", description="Any other is left out."
    )
    name: ToolName = ""
    description: str | None = None
    input_schema: Any = Field(None, description="A JSON Schema for an object.")
    strict: bool = False
    defer_loading: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if self.type == "function":
            raise refusal("type", "That is OpenAI's form. Send `name` and `input_schema`")
        if self.type == "custom" and not self.name:
            raise refusal("name", "Field required", "missing_required_parameter")
        return self


class ToolSelection(RequestModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ChangedTool(RequestModel):
    """By its name, or else by its whole definition."""

    name: str = ""
    definition: ToolDefinition | None = None

    @property
    def tool_name(self) -> str:
        return self.definition.name if self.definition else self.name
