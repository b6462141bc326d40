"""The API of Text Generation Inference."""

from gateway.apis.tgi import routes
from gateway.apis.tgi.errors import word_error
from gateway.http.api import API

api = API([routes.router], word_error)
