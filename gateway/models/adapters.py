"""A LoRA adapter, offered as a model of its own."""

import time
import uuid
from pathlib import Path

from backends.base import Adapter, DropAdapter
from gateway.models.managed import ManagedModel


class NamedAdapter:
    def __init__(
        self, name: str, base: ManagedModel, folder: Path, path: str, scale: float
    ) -> None:
        self.name = name
        self.base = base
        self.spec = Adapter(uuid.uuid4().hex, str(folder), path, scale)
        self.created = int(time.time())
        # The catalog is one, for as long as it lists the adapter.
        self._users = 1

    def hold(self) -> None:
        self._users += 1

    def release(self) -> None:
        """Requests that began before an unloading still hold it, and finish with it."""
        self._users -= 1
        if not self._users and self.base.served:
            self.base.served.tell(DropAdapter(self.spec.key))
