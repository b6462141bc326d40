"""A LoRA adapter, offered as a model of its own."""

import time
import uuid
from pathlib import Path

from backends.base import Adapter, DropAdapter
from backends.errors import BackendError
from gateway.models.managed import ManagedModel
from gateway.settings import AdapterSettings


class NamedAdapter:
    def __init__(
        self, name: str, base: ManagedModel, folder: Path, settings: AdapterSettings
    ) -> None:
        self.name = name
        self.base = base
        self.settings = settings
        self.spec = Adapter(uuid.uuid4().hex, str(folder), settings.path, settings.scale)
        self.created = int(time.time())
        # The catalog is one, for as long as it lists the adapter.
        self._users = 1

    def is_like(self, other: "NamedAdapter") -> bool:
        ours, theirs = ((a.name, a.base, a.spec.folder, a.settings) for a in (self, other))
        return ours == theirs

    async def try_out(self) -> str | None:
        """What is wrong with it, if its base is loaded and refuses it."""
        try:
            if self.base.served:
                await self.base.served.load_adapter(self.spec)
        except BackendError as error:
            return str(error)
        return None

    def hold(self) -> None:
        self._users += 1

    def release(self) -> None:
        """Requests that began before an unloading still hold it, and finish with it."""
        self._users -= 1
        if not self._users and self.base.served:
            self.base.served.tell(DropAdapter(self.spec.key))
