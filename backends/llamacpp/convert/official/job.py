"""What the process that runs llama.cpp's converter is asked to do, and what it answers."""

import msgspec

from backends.errors import LoadError


class ConverterError(LoadError):
    """llama.cpp's converter knows the architecture, and failed on this checkpoint."""

    def __init__(self, message: str, *, is_lasting: bool = False) -> None:
        super().__init__(message)
        # Whether the checkpoint is the cause, and not the machine.
        self.is_lasting = is_lasting


class Job(msgspec.Struct):
    tree: str
    folder: str
    output: str
    name: str
    # f32, f16, bf16 or q8_0.
    number_format: str
    trust_remote_code: bool
    # None leaves the choice of its class to the converter, and the tensors as they are.
    embedder_architecture: str | None
    # Metadata to add or replace. "{arch}" in a key stands for the architecture.
    metadata: dict[str, str | int]
    # The vision tower, and not the language model.
    is_projector: bool = False


class Report(msgspec.Struct):
    """One line of its output."""

    written: int = 0
    total: int = 0
    missing_package: str | None = None
    error: str | None = None
