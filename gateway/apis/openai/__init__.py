"""OpenAI's API."""

from gateway.apis.openai import batches, embeddings, files, models, usage
from gateway.apis.openai.audio import routes as audio
from gateway.apis.openai.chat import routes as chat
from gateway.apis.openai.completions import routes as completions
from gateway.apis.openai.errors import word_error
from gateway.apis.openai.responses import routes as responses
from gateway.http.api import API

_ROUTES = (chat, completions, responses, embeddings, audio, files, batches, models, usage)

api = API([each.router for each in _ROUTES], word_error, upload_paths=frozenset({"/v1/files"}))
