"""Tools, in today's form and the older `functions` form."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from schemas.common import Items, Omitted, RequestModel, expecting, refusal
from schemas.openai.constraints import GrammarText

MAX_TOOLS = 512

ToolName = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
Syntax = Literal["lark", "regex"]


class Function(RequestModel):
    name: ToolName
    description: str | None = None
    parameters: Any = Field(None, description="A JSON Schema for an object.")
    strict: bool = False


class InputGrammar(RequestModel):
    syntax: Syntax
    definition: GrammarText


class CustomFormat(RequestModel):
    type: Literal["text", "grammar"] = "text"
    grammar: InputGrammar | None = None

    @model_validator(mode="after")
    def _has_its_grammar(self) -> Self:
        if self.type == "grammar" and self.grammar is None:
            raise refusal("grammar", "Field required", "missing_required_parameter")
        return self


class Custom(RequestModel):
    """A tool that takes text, not JSON."""

    name: ToolName
    description: str | None = None
    format: CustomFormat = CustomFormat()


class FunctionOrCustom(RequestModel):
    """Its other fields are named `function` and `custom`, and its type says which it has."""

    type: Literal["function", "custom"] = "function"

    @model_validator(mode="before")
    @classmethod
    def _is_known(cls, tool: Any) -> Any:
        if isinstance(tool, dict) and tool.get("type") not in (None, "function", "custom"):
            raise refusal("type", f"A tool of type {str(tool['type'])[:40]!r} is not supported")
        return tool

    @model_validator(mode="after")
    def _has_its_field(self) -> Self:
        if getattr(self, self.type) is None:
            raise refusal(self.type, "Field required", "missing_required_parameter")
        return self

    @property
    def name(self) -> str:
        return str(getattr(self, self.type).name)


class Tool(FunctionOrCustom):
    function: Function | None = None
    custom: Custom | None = None


class Name(RequestModel):
    name: str


class NamedTool(FunctionOrCustom):
    function: Name | None = None
    custom: Name | None = None


class ToolSubset(RequestModel):
    mode: Literal["auto", "required"]
    tools: Items[NamedTool]


class AllowedTools(RequestModel):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


ToolChoice = Annotated[
    Literal["auto", "none", "required"] | NamedTool | AllowedTools,
    expecting('"auto", "none", "required", a named tool or `allowed_tools`'),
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


class CalledCustom(BaseModel):
    name: str
    input: str


class ReplyCustomCall(BaseModel):
    id: str
    type: Literal["custom"] = "custom"
    custom: CalledCustom


class FunctionDelta(BaseModel):
    name: Omitted[str] = None
    arguments: str = ""


class ToolCallDelta(BaseModel):
    index: int
    id: Omitted[str] = None
    type: Omitted[Literal["function"]] = None
    function: FunctionDelta


class CustomDelta(BaseModel):
    name: Omitted[str] = None
    input: str = ""


class CustomCallDelta(BaseModel):
    index: int
    id: Omitted[str] = None
    type: Omitted[Literal["custom"]] = None
    custom: CustomDelta
