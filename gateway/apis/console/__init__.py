"""The web console, whose pages call the other APIs as any client does."""

from gateway.apis.console import reference, routes
from gateway.apis.console.files import FILES
from gateway.apis.openai.errors import word_error
from gateway.http.api import API

api = API([routes.router, reference.router], word_error, public_paths=reference.PATHS.union(FILES))
