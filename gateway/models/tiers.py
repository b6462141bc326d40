"""From the server's settings to what each worker's cache may keep in memory and on disk."""

from backends.engine.tiers.limits import DiskLimits, TierLimits
from gateway.settings import ServerSettings


def tier_limits(server: ServerSettings, *, on_disk: bool = True) -> TierLimits:
    is_wanted = server.store_responses if server.disk_cache is None else server.disk_cache
    disk = None
    if on_disk and is_wanted and server.disk_cache_size:
        sizes = int(server.disk_cache_size), int(server.disk_cache_min_free)
        disk = DiskLimits(str(server.cache_folder), *sizes)
    # A budget counts only what models hold when they are loaded.
    unset = None if server.memory_budget is None else 0
    memory = unset if server.memory_cache_size is None else int(server.memory_cache_size)
    return TierLimits(server.cache_min_tokens, memory, disk)
