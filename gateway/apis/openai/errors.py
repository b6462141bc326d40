"""OpenAI's error object."""

from gateway.errors import GatewayError, LimitError
from gateway.http.errors import status_of
from gateway.models.upstream_errors import UpstreamError
from schemas.common import ErrorDetail, ErrorReply

_TYPES = {401: "authentication_error", 403: "permission_error"}


def word_error(error: GatewayError, status: int) -> tuple[int, ErrorReply]:
    return status, ErrorReply(error=error_detail(error))


def error_detail(error: GatewayError) -> ErrorDetail:
    status = status_of(error)
    type_ = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
    if isinstance(error, LimitError):
        type_ = error.code if error.limit == "budget" else error.limit
    elif isinstance(error, UpstreamError):
        type_ = error.type or type_
    return ErrorDetail(message=error.message, type=type_, param=error.param, code=error.code)
