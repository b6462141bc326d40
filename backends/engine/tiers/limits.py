"""What the gateway allows a worker's tiers."""

import msgspec


class DiskLimits(msgspec.Struct, frozen=True):
    folder: str
    # For all the models and servers that use the folder.
    size_bytes: int
    min_free_bytes: int


class TierLimits(msgspec.Struct, frozen=True):
    min_tokens: int
    # None leaves it to the worker, which knows what is free once its model is loaded.
    memory_bytes: int | None
    disk: DiskLimits | None = None

    @property
    def least_gain(self) -> int:
        """Fewer tokens than this are worth neither a restore nor a checkpoint of their own."""
        return max(1, self.min_tokens // 16)
