"""Routes that OpenAI lacks, for any key. They take a key and word an error as OpenAI's do."""

from gateway.apis.extensions import (
    connect,
    decision_fields,
    decisions,
    own_usage,
    rerank,
    tokenizer,
)
from gateway.apis.openai.errors import word_error
from gateway.http.api import API

_MODULES = decisions, decision_fields, rerank, tokenizer, own_usage, connect

api = API([each.router for each in _MODULES], word_error)
