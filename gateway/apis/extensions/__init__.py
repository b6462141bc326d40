"""Routes that OpenAI lacks, for any key. They take a key and word an error as OpenAI's do."""

from gateway.apis.extensions import decisions, own_usage, rerank, tokenizer
from gateway.apis.openai.errors import word_error
from gateway.http.api import API

api = API([each.router for each in (decisions, rerank, tokenizer, own_usage)], word_error)
