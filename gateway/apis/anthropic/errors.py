"""Anthropic's error object."""

import re

from gateway.errors import ContextError, GatewayError
from gateway.models.upstream_errors import UpstreamError
from schemas.anthropic.replies import AnthropicError, AnthropicErrorDetail

_OVERLOADED = 529
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    _OVERLOADED: "overloaded_error",
}
# As OpenAI, vLLM, llama.cpp and Hearthgate word it.
_UPSTREAM_OVERFLOW = re.compile(r"maximum context length|exceeds the (available )?context")
_TOKENS = re.compile(r"\b(\d{1,12}) (?:input )?tokens")


def word_error(error: GatewayError, status: int) -> tuple[int, AnthropicError]:
    if error.code in ("queue_full", "server_busy"):
        status = _OVERLOADED
    type_ = _TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return status, AnthropicError(error=AnthropicErrorDetail(type=type_, message=_message(error)))


def _message(error: GatewayError) -> str:
    """Claude Code compacts a conversation only after Anthropic's own words for an overflow."""
    if isinstance(error, ContextError):
        return _too_long(error.tokens, error.context)
    if isinstance(error, UpstreamError) and _UPSTREAM_OVERFLOW.search(error.message):
        counts = list(map(int, _TOKENS.findall(error.message)[:2]))
        if len(counts) == 2:
            return _too_long(max(counts), min(counts))
        return f"prompt is too long: {error.message}"
    return error.message


def _too_long(tokens: int, context: int) -> str:
    # A prompt that just fills the context leaves no room for a reply.
    return f"prompt is too long: {tokens} tokens > {min(context, tokens - 1)} maximum"
