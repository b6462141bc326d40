"""Puts a caller's text in the prompt or the template that an embedder or a reranker expects."""

from functools import lru_cache
from typing import Any

from backends.base import InputFormat
from gateway.chat.template import ChatTemplate
from gateway.errors import GatewayError
from gateway.models.served import ServedModel

# The names that clients and models have for each kind of input.
_KINDS = {
    "query": ("query", "search_query"),
    "document": ("document", "passage", "corpus", "search_document"),
}


class Framing:
    def __init__(self, model: ServedModel, input_type: str | None) -> None:
        self._vocabulary, self._escape = model.info.vocabulary, model.escaper.escape
        self._format = self._vocabulary.input_format
        name = (input_type or "").strip()
        self._kind = next((kind for kind, names in _KINDS.items() if name.lower() in names), None)
        self.prompt = _choose_prompt(self._format, name, self._kind)
        self.has_template = self._format.template is not None
        if self.prompt and not self._format.pools_prompt:
            message = "This model leaves its prompt out of the pooling, which is not served."
            raise GatewayError(message, param="input_type")

    def quote(self, text: str) -> str:
        return self._escape(text.lower() if self._format.lowercase else text)

    def prompted(self, text: str) -> str:
        """The prompt is the model's own, so any control tokens in it stay so."""
        return (self.prompt.lower() if self._format.lowercase else self.prompt) + self.quote(text)

    def single(self, text: str) -> str:
        # A tokenizer that adds no special tokens would make nothing of an empty text.
        return self._render(user=text) if self.has_template else self.prompted(text) or " "

    def pair(self, query: str, document: str) -> str:
        return self._render(query=query, document=document)

    def _render(self, **texts: str) -> str:
        contents = {"system": self.prompt} if self.prompt else {}
        contents |= {role: self.quote(text) for role, text in texts.items()}
        messages = [
            {"role": role, "content": self._content(each)} for role, each in contents.items()
        ]
        variables: dict[str, Any] = {"task": self._kind} if self._kind else {}
        variables |= {"add_generation_prompt": False} | self._format.template_variables
        template = _compiled(self._format.template, tuple(self._vocabulary.named_tokens.items()))
        return template.render(messages, [None], variables)

    def _content(self, text: str) -> Any:
        return [{"type": "text", "text": text}] if self._format.has_parts else text


def _choose_prompt(input_format: InputFormat, name: str, kind: str | None) -> str:
    prompts = input_format.prompts
    if not name:
        return input_format.default_prompt
    if kind:
        return next(filter(None, map(prompts.get, (name, *_KINDS[kind]))), "")
    if name in prompts or not any(prompts.values()):
        return prompts.get(name, "")
    choices = ", ".join(dict.fromkeys([*_KINDS, *prompts]))
    message = f"This model has no prompt named {name!r}; `input_type` can be {choices}."
    raise GatewayError(message, param="input_type")


@lru_cache(maxsize=16)
def _compiled(source: str, named_tokens: tuple[tuple[str, str], ...]) -> ChatTemplate:
    template = ChatTemplate(source, dict(named_tokens))
    if template.problem:
        raise GatewayError(f"The model {template.problem}.", param="model")
    return template
