"""How long a text a transformers config allows. The torch runtime needs this on a bare machine."""

from typing import Any


def context_limits(config: dict[str, Any]) -> tuple[int, int | None]:
    """The most tokens that the model can take, and fewer that it is exact for, if any."""
    # Mamba 2 has no positions, and so its config has no limit.
    unstated = 131_072 if config.get("model_type") == "mamba2" else 2048
    most = config.get("max_position_embeddings") or config.get("n_positions") or unstated
    rope = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
    kind = rope.get("rope_type") or rope.get("type")
    original = rope.get("original_max_position_embeddings")
    if kind == "yarn" and original and rope.get("factor"):
        most = max(most, int(original * rope["factor"]))
    return most, original if kind == "longrope" else None
