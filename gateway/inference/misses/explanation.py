"""Sets what the cache gave beside what the key's earlier prompts could have given."""

from dataclasses import dataclass

from backends.base import Usage
from gateway.chat.conversation import Conversation
from gateway.inference.misses.history import Prompt
from gateway.inference.misses.places import locate
from schemas.common import CacheMiss, CacheReport, Parting

# Templates rewrite the last few tokens of a prompt once it has been answered.
_SLACK_TOKENS = 8
# A hybrid model resumes from a checkpoint, which may lie this far before a turn's start.
_REREAD_TOKENS = 32


@dataclass(frozen=True, slots=True)
class Precedent:
    """How a prompt stands to the nearest of its key's earlier ones."""

    prompt: Prompt
    shared: int = 0
    parting: Parting | None = None


def compare(prompt: Prompt, earlier: Prompt | None, conversation: Conversation | None) -> Precedent:
    if earlier is None:
        return Precedent(prompt)
    shared = prompt.shared_tokens(earlier)
    if shared in (0, prompt.length) or shared >= earlier.length - _SLACK_TOKENS:
        return Precedent(prompt, shared)
    if conversation and earlier.text:
        return Precedent(prompt, shared, locate(shared, prompt, earlier, conversation))
    return Precedent(prompt, shared, Parting(token=shared))


def explain(usage: Usage, precedent: Precedent | None) -> CacheReport:
    source = usage.cache_tier if usage.cached_tokens else None
    # The last token is always computed, for its logits.
    if precedent is None or usage.cached_tokens >= usage.prompt_tokens - 1:
        return CacheReport(source=source)
    lost = precedent.shared - usage.cached_tokens
    # Another key's prompt, or one from before a restart, may have given more.
    parting = precedent.parting if lost >= 0 else None
    is_evicted = lost > (_REREAD_TOKENS if source else _SLACK_TOKENS)
    miss: CacheMiss = "evicted" if is_evicted else "new"
    if parting and (miss == "new" or lost < usage.prompt_tokens - precedent.shared):
        miss = "parted"
    return CacheReport(source=source, miss=miss, parted_at=parting)
