"""The memory that a machine offers one model."""

from dataclasses import dataclass, replace

# Kept clear on each device, for drivers, for other programs and for the estimate's error.
_MARGIN, _MOST_MARGIN = 0.1, 2**30
FREE = "that is free"


@dataclass(frozen=True, slots=True)
class Memory:
    host: int
    gpus: tuple[int, ...] = ()
    # Then what is on a GPU takes main memory too, as on Apple silicon.
    is_unified: bool = False
    # What other loaded models may still take of `host`, as their caches fill.
    promised: int = 0
    # The weights of the models that this one should leave room for.
    neighbours: int = 0
    # The replicas of this model on the machine, and on each of its GPUs.
    copies: int = 1
    gpu_copies: int = 1
    # Where the two figures come from, for messages.
    host_origin: str = FREE
    gpu_origin: str = FREE

    def usable(self) -> "Memory":
        return replace(self, host=_usable(self.host), gpus=tuple(map(_usable, self.gpus)))

    def own(self) -> "Memory":
        """What one replica can count on, when every loaded model has filled its cache."""
        gpus = tuple(each // self.gpu_copies for each in self.gpus)
        return replace(self, host=(self.host - self.promised) // self.copies, gpus=gpus)

    def share(self, weights: int, host_need: int, gpu_needs: tuple[int, ...]) -> "Memory":
        """What a model needs, and of what is then to spare, a part by the size of its weights."""
        # A GPU's cache is taken at once, and there it would be taken from the user's programs.
        part = weights / (weights + self.neighbours) / (2 if self.is_unified else 1)

        def allowed(free: int, need: int, others: float) -> int:
            return need + max(0, int(part * (free - need - others)))

        in_host = self.neighbours if self.is_unified or not self.gpus else 0
        # An eighth stays for the prompts that leave the live cache, and for other programs.
        in_host += self.host // 8
        on_each = self.neighbours / max(1, len(self.gpus))
        gpus = (allowed(*each, on_each) for each in zip(self.gpus, gpu_needs, strict=True))
        return replace(self, host=allowed(self.host, host_need, in_host), gpus=tuple(gpus))


def with_margin(need: int) -> int:
    """How much must be free for `need` bytes to fit."""
    return need + min(_MOST_MARGIN, int(need * _MARGIN / (1 - _MARGIN)) + 1)


def _usable(free: int) -> int:
    return free - min(_MOST_MARGIN, int(free * _MARGIN))
