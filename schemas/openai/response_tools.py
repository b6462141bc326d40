"""The tools of the Responses API."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationInfo, model_validator

from schemas.common import Items, Omitted, RequestModel, refusal
from schemas.openai.constraints import GrammarText
from schemas.openai.tools import MAX_TOOLS, Function, Syntax, ToolName

# Those that OpenAI's servers run. Some have versions, whose types go on with a date.
_HOSTED = (
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "programmatic_tool_calling",
    "tool_search",
)


class FunctionTool(Function):
    type: Literal["function"] = "function"
    defer_loading: Omitted[bool] = Field(None, description="Hide it until a search finds it.")


class InputFormat(RequestModel):
    type: Literal["text", "grammar"] = "text"
    syntax: Omitted[Syntax] = None
    definition: Omitted[GrammarText] = None

    @model_validator(mode="after")
    def _has_its_grammar(self) -> Self:
        if self.type == "text" and self.definition is not None:
            raise refusal("type", 'A format with a `definition` needs the type "grammar"')
        for name in ("syntax", "definition"):
            if self.type == "grammar" and getattr(self, name) is None:
                raise refusal(name, "Field required", "missing_required_parameter")
        return self


class CustomTool(RequestModel):
    type: Literal["custom"]
    name: ToolName
    description: Omitted[str] = None
    format: Omitted[InputFormat] = None
    defer_loading: Omitted[bool] = None


class SearchTool(RequestModel):
    """The client looks for further tools when the model calls this."""

    type: Literal["tool_search"]
    execution: Literal["client"]
    description: str | None = None
    parameters: Any = None


class HostedTool(RequestModel):
    """One that OpenAI would run, such as `web_search`. It is left out."""

    type: str = Field(pattern=r"^[a-z0-9_]{1,64}$")


def _is_hosted(tool: Any) -> bool:
    is_named = isinstance(tool, dict) and str(tool.get("type")).startswith(_HOSTED)
    return is_named and tool.get("execution") != "client"


def _by_type(**classes: type[BaseModel]) -> BeforeValidator:
    """Errors then name a field by its path alone, where a union would add its members' names."""

    def validate(tool: Any, info: ValidationInfo) -> Any:
        if isinstance(tool, BaseModel):
            return tool
        kind = str(tool.get("type") or "function") if isinstance(tool, dict) else "function"
        if not (chosen := classes.get("hosted" if _is_hosted(tool) else kind)):
            raise refusal("type", f"A tool of type {kind[:40]!r} is not supported here")
        return chosen.model_validate(tool, context=info.context)

    return BeforeValidator(validate)


class Namespace(RequestModel):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Items[
        Annotated[FunctionTool | CustomTool, _by_type(function=FunctionTool, custom=CustomTool)]
    ] = Field([], max_length=MAX_TOOLS)


AnyTool = Annotated[
    FunctionTool | CustomTool | Namespace | SearchTool | HostedTool,
    _by_type(
        function=FunctionTool,
        custom=CustomTool,
        namespace=Namespace,
        tool_search=SearchTool,
        hosted=HostedTool,
    ),
]
AnyTools = Annotated[Items[AnyTool], Field(max_length=MAX_TOOLS)]


class ChosenTool(RequestModel):
    type: Literal["function", "custom", "namespace", "tool_search", "allowed_tools"] = "function"
    name: Omitted[str] = None
    namespace: Omitted[str] = None
    mode: Omitted[Literal["auto", "required"]] = None
    tools: Omitted[Annotated[Items["ChosenTool"], Field(max_length=MAX_TOOLS)]] = None


def without_hosted(choice: Any) -> Any:
    """A choice that leaves the model nothing to call but a hosted tool is refused."""
    if not isinstance(choice, dict):
        return choice
    is_subset = choice.get("type") == "allowed_tools" and isinstance(choice.get("tools"), list)
    listed = choice["tools"] if is_subset else [choice]
    if ours := [t for t in listed if not _is_hosted(t) or t.get("type") == "tool_search"]:
        return (
            choice | {"mode": choice.get("mode") or "auto", "tools": ours} if is_subset else choice
        )
    if listed and (not is_subset or choice.get("mode") == "required"):
        kind = str(listed[0]["type"])[:40]
        raise refusal("type", f"The tool {kind!r} cannot be forced: this server hosts no tools")
    return "none" if listed else choice
