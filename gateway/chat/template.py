"""Renders a chat template as transformers does, in Jinja's sandbox."""

import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from backends.escaping import BREAK
from gateway.constraints import budget
from gateway.errors import GatewayError

Dicts = list[dict[str, Any]]
# What becomes of BREAK in a template that prints a dictionary, or writes JSON in ASCII.
SPELLED_BREAK = ascii(BREAK).strip("'")


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own declaration)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    value = list(value) if isinstance(value, Iterator) else value
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Some templates look through all the messages for each message. Every loop reads a field."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        budget.check()
        # Jinja would get there only after an exception, and this is most of a template's work.
        if type(obj) is dict and attribute in obj and not hasattr(dict, attribute):
            return obj[attribute]
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Templates written for llama.cpp keep queues. Any list that they get is a copy."""
        is_queue = type(obj) is list and attr in ("append", "pop")
        return is_queue or super().is_safe_attribute(obj, attr, value)

    def getitem(self, obj: Any, argument: Any) -> Any:
        budget.check()
        return super().getitem(obj, argument)


_environment = _Sandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
)
_environment.filters["tojson"] = _to_json
_environment.globals["raise_exception"] = _raise_exception
_environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


def compile_template(source: str) -> Template:
    template = _environment.from_string(source)
    # Every rendering copies these, which is slow from the ChainMap that Jinja makes.
    template.globals = dict(template.globals)
    return template


class ChatTemplate:
    def __init__(self, source: str | None, named_tokens: dict[str, str]) -> None:
        self.source = source or ""
        self.problem = None if source else "has no chat template"
        self._named_tokens = named_tokens
        try:
            self._template = compile_template(self.source)
        except TemplateSyntaxError as error:
            self._template = compile_template("")
            self.problem = f"has a broken chat template (line {error.lineno}: {error.message})"
        self._is_demanding = False
        self._is_demanding = not self.attempt([{"role": "user", "content": "Hi"}], None)

    def render(
        self, messages: Dicts, forms_of_tools: Iterable[Dicts | None], variables: dict[str, Any]
    ) -> str:
        """With the first form of the tools that the template does not fail on."""
        errors: list[Exception] = []
        for tools in forms_of_tools:
            try:
                given = self._defaults(tools) | variables | {"messages": messages}
                return self._template.render(given).replace(SPELLED_BREAK, BREAK)
            except budget.OverBudgetError:
                raise
            except Exception as error:  # A template is a program, and can fail in any way.
                errors.append(error)
        message = f"The model's chat template refused the messages: {str(errors[-1])[:500]}"
        raise GatewayError(message, param="messages") from errors[-1]

    def attempt(self, messages: Dicts, tools: Dicts | None, **variables: Any) -> str:
        """The prompt, or "" if the template refuses."""
        try:
            return self.render(messages, [tools], variables)
        except budget.OverBudgetError:
            raise
        except GatewayError:
            return ""

    def _defaults(self, tools: Dicts | None) -> dict[str, Any]:
        usual = {"documents": None, "tools": tools or None, "add_generation_prompt": True}
        if not self._is_demanding:
            return self._named_tokens | usual
        # A template that was made for tools loops over them unasked, and Firefunction's wants more.
        functions = _to_json([tool["function"] for tool in tools or []], indent=2)
        today = datetime.now().strftime("%b %d %Y")
        more = {"tools": tools or [], "functions": functions, "datetime": today}
        return self._named_tokens | usual | more
