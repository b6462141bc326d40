"""The latest requests to models, kept in memory. They hold no prompt, reply or secret."""

import time
from collections import deque

from gateway.inference.context import RequestContext, milliseconds
from schemas.admin import RecentRequest

MOST_REQUESTS = 200


class RecentRequests:
    def __init__(self) -> None:
        self.newest_first = deque[RecentRequest](maxlen=MOST_REQUESTS)

    def observe(self, context: RequestContext) -> None:
        """Neither strangers nor the lines of a batch may push the others out."""
        if context.operation and context.account and not context.recorder:
            self.newest_first.appendleft(_summary(context))


def _summary(context: RequestContext) -> RecentRequest:
    assert context.account is not None
    work, key = context.work, context.account.key
    outcome = "failed" if context.error else "cancelled"
    request = RecentRequest(
        id=context.id,
        ended_at=time.time(),
        route=context.route,
        key_id=key.id,
        key_name=key.name,
        model=context.model,
        status=context.status,
        outcome=work.outcome if work else "ok" if context.status == 200 else outcome,
        error=context.error,
        total_ms=milliseconds(context.seconds),
        load_ms=milliseconds(context.load_seconds),
    )
    if work:
        usage = work.usage
        request.prompt_tokens, request.cached_tokens = usage.prompt_tokens, usage.cached_tokens
        request.completion_tokens = usage.completion_tokens
        request.audio_seconds, request.characters = usage.audio_seconds, usage.characters
        request.is_estimated = work.is_estimated
        # Only our own workers are sent a request, and only they say where the time went.
        request.timings = context.timings() if work.request else None
    return request
