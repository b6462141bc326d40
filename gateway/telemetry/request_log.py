"""One line for each request. It holds no prompt, reply or secret."""

import logging

from gateway.inference.context import RequestContext, milliseconds
from schemas.common import Parting

log = logging.getLogger(__name__)

# Machines and the console ask for these every few seconds.
_POLLED = ("/health", "/metrics", "/admin/models", "/admin/disk", "/admin/requests")
_LONGEST_PATH = 200


def log_request(context: RequestContext) -> None:
    polled = context.route in _POLLED and context.method != "POST" and context.status in (200, 503)
    level = logging.DEBUG if polled or context.recorder else logging.INFO
    if not log.isEnabledFor(level):
        return
    fields = {
        "id": context.id,
        "method": context.method,
        "path": context.path[:_LONGEST_PATH],
        "status": context.status,
        "error": context.error,
        "client": context.client,
        "key": context.account and context.account.key.name,
        "model": context.model,
        "ms": _milliseconds(context.seconds),
    }
    if work := context.work:
        cache = work.cache
        fields |= {
            "outcome": work.outcome,
            "estimated": work.is_estimated or None,
            "prompt": work.usage.prompt_tokens,
            "cached": work.usage.cached_tokens,
            "cache_source": cache.source if work.precedent else None,
            "cache_miss": cache.miss,
            "parted_at": cache.parted_at and _in_one_word(cache.parted_at),
            "completion": work.usage.completion_tokens,
            "audio_seconds": work.usage.audio_seconds or None,
            "characters": work.usage.characters or None,
            "load_ms": round(context.load_seconds * 1000) or None,
            "first_token_ms": _milliseconds(work.first_token_seconds),
            "ms_per_token": _milliseconds(work.seconds_per_token),
        }
    known = {name: value for name, value in fields.items() if value is not None}
    log.log(level, "request", extra={"fields": known})


def _in_one_word(parting: Parting) -> str:
    return ",".join(f"{name}:{value}" for name, value in parting.model_dump().items())


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else milliseconds(seconds)
