"""From TGI's parameters to a request to continue a text."""

import secrets
from typing import Any

from gateway.apis.sampling import decode_settings
from gateway.constraints.answer import OutputFormat
from gateway.errors import GatewayError, validated
from gateway.inference.completion import TextRequest
from schemas.openai.constraints import MAX_GRAMMAR_LENGTH
from schemas.sampling import GenerationOptions
from schemas.tgi import TGIGrammar, TGIParameters, TGIRequest

# For errors: the core's names, and ours.
NAMES = {"prompt": "inputs", "max_tokens": "max_new_tokens"}


def decode_request(body: TGIRequest, stream: bool) -> TextRequest:
    asked = body.parameters
    if stream and (asked.best_of > 1 or asked.decoder_input_details):
        raise GatewayError("`best_of` and `decoder_input_details` are not for streams.")
    if asked.best_of > 1 and not asked.samples:
        raise GatewayError("`best_of` needs sampling: set `do_sample`.", param="best_of")
    options = validated(GenerationOptions, _options(asked) | {"stream": stream})
    needs_tokens = stream or asked.wants_details or asked.best_of > 1
    return TextRequest(
        prompts=[body.inputs],
        settings=decode_settings(options, asked.top_n_tokens if needs_tokens else None),
        output=_output(asked.grammar) if asked.grammar else None,
        score_prompt=asked.decoder_input_details,
        keep_stop=True,
        keep_last=asked.truncate,
    )


def _options(asked: TGIParameters) -> dict[str, Any]:
    """Every field is given, since TGI ignores a model's own sampling defaults."""
    same = {"top_k", "top_p", "stop", "frequency_penalty", "repetition_penalty"}
    fields = asked.model_dump(include=same) | {"n": asked.best_of, "min_p": 0}
    fields |= {"max_tokens": asked.max_new_tokens, "temperature": asked.samples * asked.temperature}
    if asked.samples:
        # The details say which seed gives the reply again.
        fields["seed"] = secrets.randbits(53) if asked.seed is None else asked.seed
    return fields


def _output(grammar: TGIGrammar) -> OutputFormat:
    value: Any = grammar.value
    if grammar.type != "regex":
        is_named = grammar.type == "json_schema" and isinstance(value, dict)
        return OutputFormat("json", value.get("schema", value) if is_named else value, "grammar")
    if not isinstance(value, str) or len(value) > MAX_GRAMMAR_LENGTH:
        message = f"`grammar`: A regex is a string of at most {MAX_GRAMMAR_LENGTH} characters."
        raise GatewayError(message, param="grammar")
    return OutputFormat("regex", value, "grammar")
