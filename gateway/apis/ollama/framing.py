"""Ollama's error object, and its streams of one JSON object to a line."""

from pydantic import BaseModel

from gateway.errors import GatewayError
from gateway.http.replies import json_line
from schemas.ollama.common import OllamaError


def word_error(error: GatewayError, status: int) -> tuple[int, OllamaError]:
    # Clients look for these words, and not for the status.
    opening = "Model not found. " if error.code == "model_not_found" else ""
    return status, OllamaError(error=opening + error.message)


class _JSONLines:
    media_type, ending = "application/x-ndjson", ""

    def frame(self, message: BaseModel) -> str:
        return json_line(message) + "\n"

    def failure(self, error: GatewayError) -> list[BaseModel]:
        return [OllamaError(error=error.message)]


JSON_LINES = _JSONLines()
