"""Where every request for a model comes in. It is tried on its model, then on the fallbacks."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

from backends.errors import BackendError
from gateway.accounts.registry import AccountRegistry
from gateway.errors import GatewayError, as_gateway_error
from gateway.inference.attempt import Attempt
from gateway.inference.context import RequestContext
from gateway.inference.misses.history import PromptHistory
from gateway.models.catalog import Catalog
from gateway.models.upstream_errors import UpstreamError
from gateway.settings import ServerSettings

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class InferenceService:
    settings: ServerSettings
    catalog: Catalog
    accounts: AccountRegistry
    prompts: PromptHistory = field(default_factory=PromptHistory)

    def attempt(self, context: RequestContext, earlier: Attempt | None = None) -> Attempt:
        return Attempt(context, self.catalog, self.accounts, self.prompts, earlier)

    async def with_fallbacks(
        self, attempt: Attempt, name: str, answer: Callable[[Attempt, str], Awaitable[T]]
    ) -> T:
        """`answer` is given a model's name. Once it has returned, there is no falling back."""
        context = attempt.context
        for fallback in self.catalog.fallbacks(name, attempt.key.models):
            try:
                return await answer(attempt, name)
            except (GatewayError, BackendError) as failure:
                if not _is_the_models_fault(error := as_gateway_error(failure)):
                    raise
            log.warning("%s: trying a fallback after %s", context.model, error.code)
            context.error = error.code
            await attempt.close()
            context.error = context.work = None
            attempt, name = self.attempt(context, attempt), fallback.id
        return await answer(attempt, name)


def _is_the_models_fault(error: GatewayError) -> bool:
    is_busy = isinstance(error, UpstreamError) and error.status == 429
    return is_busy or error.kind in ("failed", "unavailable")
