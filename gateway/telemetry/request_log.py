"""One line for each request. It holds no prompt, reply or secret."""

import logging

from gateway.inference.context import RequestContext

log = logging.getLogger(__name__)

# Machines and the console ask for these every few seconds.
_POLLED = ("/health", "/metrics", "/admin/models")
_LONGEST_PATH = 200


def log_visit(visit: RequestContext) -> None:
    polled = visit.route in _POLLED and visit.status in (200, 503)
    level = logging.DEBUG if polled or visit.recorder else logging.INFO
    if not log.isEnabledFor(level):
        return
    fields = {
        "id": visit.id,
        "method": visit.scope["method"],
        "path": visit.scope["path"][:_LONGEST_PATH],
        "status": visit.status,
        "error": visit.error,
        "client": (visit.scope.get("client") or [None])[0],
        "key": visit.account and visit.account.key.name,
        "model": visit.model,
        "ms": _milliseconds(visit.seconds),
    }
    if work := visit.work:
        fields |= {
            "outcome": work.outcome,
            "estimated": work.is_estimated or None,
            "prompt": work.usage.prompt_tokens,
            "cached": work.usage.cached_tokens,
            "completion": work.usage.completion_tokens,
            "first_token_ms": _milliseconds(work.first_token_seconds),
            "ms_per_token": _milliseconds(work.seconds_per_token),
        }
    known = {name: value for name, value in fields.items() if value is not None}
    log.log(level, "request", extra={"fields": known})


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 2)
