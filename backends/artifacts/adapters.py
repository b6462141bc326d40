"""Finds an adapter's files, which may not lie outside the adapter folder."""

from pathlib import Path

from backends.errors import LoadError

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def locate_adapter(folder: str, path: str) -> Path:
    """A PEFT folder or a GGUF file. Links are followed before anything is checked or read."""
    try:
        root = Path(folder).resolve()
        target = (root / path).resolve()
        files = [target, *((target / name).resolve() for name in (PEFT_CONFIG, PEFT_WEIGHTS))]
        if not all(file.is_relative_to(root) for file in files):
            raise LoadError(f"it is, or links to something, outside the adapter folder {root}")
        if target.is_file() and target.name in (PEFT_CONFIG, PEFT_WEIGHTS):
            return locate_adapter(folder, str(target.parent))
        if not (target.is_file() or files[1].is_file()):
            raise LoadError(f"{target} is neither a GGUF file nor a folder with {PEFT_CONFIG}")
        if target.is_dir() and not files[2].is_file():
            raise LoadError(f"{target} has no {PEFT_WEIGHTS}; pickled weights are not loaded")
    except (OSError, RuntimeError, ValueError) as error:
        raise LoadError(f"its path cannot be followed: {error}") from error
    return target
