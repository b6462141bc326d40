"""What a caller asks of a model that chats, in no API's terms. Each API decodes to this."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any, Literal

from msgspec import Struct, field

from gateway.constraints.answer import OutputFormat
from gateway.constraints.input_grammar import InputGrammar

Role = Literal["system", "user", "assistant", "tool"]


class Text(Struct):
    text: str


class Image(Struct, frozen=True):
    """As the caller gave it. `inference/images/` reads it, once the model is known."""

    # The field of the request that it came in, for errors.
    param: str
    # A data URL or a web address. Empty for one of the key's stored files.
    url: str = ""
    file_id: str = ""
    detail: str = "auto"

    @classmethod
    def from_base64(cls, param: str, data: str) -> "Image":
        return cls(param, data if data.startswith("data:") else f"data:;base64,{data}")


def joined(pieces: Iterable[str | Image], between: str = "") -> list[Text | Image]:
    """Texts that follow each other become one, and empty ones are left out."""
    content: list[Text | Image] = []
    for _, run in groupby(filter(None, pieces), type):
        alike = list(run)
        texts = [each for each in alike if isinstance(each, str)]
        content += [Text(between.join(texts))] if texts else []
        content += [each for each in alike if isinstance(each, Image)]
    return content


class Reasoning(Struct):
    text: str


class ToolCall(Struct):
    id: str | None
    name: str
    # An object, or the JSON text of one. A call that a token limit cut short is not whole JSON.
    arguments: str | dict[str, Any]


Part = Text | Image | Reasoning | ToolCall


class Message(Struct):
    role: Role
    parts: list[Part] = []
    name: str | None = None
    # For a tool's result, the id of the call that it answers.
    call_id: str | None = None

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def images(self) -> list[Image]:
        return [part for part in self.parts if isinstance(part, Image)]

    @property
    def reasoning(self) -> str | None:
        thoughts = [part.text for part in self.parts if isinstance(part, Reasoning)]
        return "".join(thoughts) if thoughts else None

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]


class Tool(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    # Refuse a schema that cannot be enforced in full.
    strict: bool = False
    # A custom tool takes text, which the model writes as its one argument. See `custom_tools.py`.
    is_custom: bool = False
    grammar: InputGrammar | None = None
    # False keeps it out of the prompt's list of tools, because a message describes it.
    is_listed: bool = True
    # The field of the request that it came in, for errors, if that is not its place in `tools`.
    param: str = ""


class ToolChoice(Struct, frozen=True):
    # "named" is exactly one call, of the one tool in `names`.
    mode: Literal["auto", "none", "required", "named"] = "auto"
    # The tools that may be called, if not all of them.
    names: list[str] | None = None
    parallel: bool = True
    # List the tools even if none may be called, so that the prompt begins as the last one did.
    always_lists: bool = False


class GenerationSettings(Struct, kw_only=True):
    """Whatever is not given comes from the model's settings, then from its generation config."""

    # By the names of `backends.base.Sampling`: temperature, top_p and so on.
    sampling: dict[str, Any] = {}
    max_tokens: int | None = None
    n: int = 1
    seed: int | None = None
    logit_bias: dict[int, float] = {}
    stop: list[str] = []
    stop_tokens: list[int] = []
    ignore_eos: bool = False
    # None for no logprobs, else how many alternatives to give beside each token.
    logprobs: int | None = None
    # False lets events come seldom, for a caller that waits for the whole reply.
    stream: bool = False


class ThinkingLimits(Struct, frozen=True, kw_only=True):
    """When to close a thought for the model. What is None comes from the model's settings."""

    # In tokens.
    budget: int | None = None
    keep_answer_room: bool | None = None
    loop_guard: bool | None = None
    # Written at the end of a thought that is closed so.
    closing_words: str = ""


class Conversation(Struct, kw_only=True):
    messages: list[Message]
    tools: list[Tool] = []
    tool_choice: ToolChoice = ToolChoice()
    output: OutputFormat | None = None
    reasoning_effort: str | None = None
    thinking: ThinkingLimits = ThinkingLimits()
    # The reply goes on from the end of the last message, which is the assistant's.
    continue_last: bool = False
    # The prompt ends by opening a new turn of the assistant's. Never with `continue_last`.
    open_reply: bool = True
    # Further variables for the chat template.
    template_options: dict[str, Any] = {}
    settings: GenerationSettings = field(default_factory=GenerationSettings)
    # Text that the reply is expected to have, more or less, which speeds it up.
    prediction: str = ""
    # Drop the oldest turns of a conversation that is too long, whatever the model's settings say.
    truncate: bool = False
    # The last message is the server's own. What is dropped is chosen as if it were not there.
    ends_with_aside: bool = False
