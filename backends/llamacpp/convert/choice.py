"""Which converter takes a checkpoint. It needs only the config, so it can precede a download."""

from backends.artifacts.checkpoint import Checkpoint
from backends.llamacpp.convert.architectures import obstacle
from backends.llamacpp.convert.official.support import architecture_for


def official_architecture(checkpoint: Checkpoint) -> str | None:
    """None if our converter takes it, else its name in llama.cpp's. Raises if neither does."""
    checkpoint.pooling  # noqa: B018 (it refuses the modules that cannot be served)
    reason = obstacle(checkpoint)
    return reason and architecture_for(checkpoint, reason)
