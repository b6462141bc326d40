"""The statuses and the error object that TGI's clients know."""

from gateway.errors import GatewayError
from schemas.tgi import TGIError

_TYPES = {
    400: "validation",
    401: "authentication_error",
    403: "permission_error",
    429: "overloaded",
    500: "generation",
    503: "overloaded",
}


def word_error(error: GatewayError, status: int) -> tuple[int, TGIError]:
    body = TGIError(error=error.message, error_type=_TYPES.get(status, "invalid_request_error"))
    return 422 if status == 400 else status, body
