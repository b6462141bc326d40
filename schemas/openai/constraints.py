"""The fields that constrain a reply: OpenAI's, and those of vLLM and llama-server."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field, model_validator

from schemas.common import Items, RequestModel, expecting, refusal

MAX_GRAMMAR_LENGTH = 2**17
MAX_CHOICES = 10_000

JSONSchema = dict[str, Any]
SchemaOrText = Annotated[JSONSchema | str, expecting("a JSON Schema, as an object or a string")]
GrammarText = Annotated[str, Field(max_length=MAX_GRAMMAR_LENGTH)]
Choices = Annotated[Items[str], Field(max_length=MAX_CHOICES)]


class NamedSchema(RequestModel):
    name: str = ""
    description: str = ""
    schema_: JSONSchema | None = Field(None, alias="schema")
    strict: bool = Field(False, description="Refuse a schema that cannot be enforced in full.")


# Defaults that are frozen need no copy for each request.
class ResponseFormat(RequestModel, frozen=True):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    schema_: JSONSchema | None = Field(
        None, alias="schema", description="As llama-server takes it."
    )

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None and self.schema_ is None:
            raise refusal("json_schema", "Field required", "missing_required_parameter")
        return self


class StructuredOutputs(RequestModel, frozen=True):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "structural_tag": ("a Lark grammar does the same here",),
        "whitespace_pattern": ("JSON always comes on one line",),
    }

    json_: SchemaOrText | None = Field(None, alias="json")
    json_object: bool = False
    regex: GrammarText | None = None
    choice: Choices | None = None
    grammar: GrammarText | None = None


class ConstraintFields(BaseModel):
    """At most one of these may be given."""

    response_format: ResponseFormat = ResponseFormat.model_validate({})
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})
    guided_json: SchemaOrText | None = None
    json_schema: SchemaOrText | None = None
    guided_regex: GrammarText | None = None
    guided_choice: Choices | None = None
    grammar: GrammarText | None = Field(None, description="GBNF or Lark.")
    guided_grammar: GrammarText | None = None
