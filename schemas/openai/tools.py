"""Tools, in today's form and the older `functions` form."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, model_validator

from schemas.common import Items, Omitted, RequestModel, expecting, refusal

MAX_TOOLS = 512


class Function(RequestModel):
    name: str = Field(pattern=r"^[\w.:/-]{1,128}$")
    description: str | None = None
    parameters: Any = Field(None, description="A JSON Schema for an object.")
    strict: bool = False


class Tool(RequestModel):
    type: Literal["function"] = "function"
    function: Function

    @model_validator(mode="before")
    @classmethod
    def _only_functions(cls, tool: Any) -> Any:
        if isinstance(tool, dict) and tool.get("type") not in (None, "function"):
            raise refusal("type", f"A tool of type {str(tool['type'])[:40]!r} is not supported")
        return tool


class Name(RequestModel):
    name: str


class NamedTool(RequestModel):
    type: Literal["function"] = "function"
    function: Name


class ToolSubset(RequestModel):
    mode: Literal["auto", "required"]
    tools: Items[NamedTool]


class AllowedTools(RequestModel):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


ToolChoice = Annotated[
    Literal["auto", "none", "required"] | NamedTool | AllowedTools,
    expecting('"auto", "none", "required", a named function or `allowed_tools`'),
]
FunctionChoice = Annotated[
    Literal["auto", "none"] | Name, expecting('"auto", "none" or an object with a name')
]


class ToolFields(BaseModel):
    tools: Items[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool = True
    functions: Items[Function] = Field([], max_length=MAX_TOOLS)
    function_call: FunctionChoice | None = None


class CalledFunction(BaseModel):
    name: str
    arguments: str


class ReplyToolCall(BaseModel):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class FunctionDelta(BaseModel):
    name: Omitted[str] = None
    arguments: str = ""


class ToolCallDelta(BaseModel):
    index: int
    id: Omitted[str] = None
    type: Omitted[Literal["function"]] = None
    function: FunctionDelta
