"""What `PackedEncoder` needs of a model, whichever kind of file it is in."""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.engine.sampler import Floats

BATCH_TOKENS, BATCH_INPUTS = 512, 64
_LARGEST_HEAD = 576
# A graph of the usual size has 2,048 nodes, and a layer takes seven.
_MOST_LAYERS = 256


@dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    hidden: int
    heads: int

    @property
    def fit_the_kernels(self) -> bool:
        if min(astuple(self)) < 1 or self.layers > _MOST_LAYERS:
            return False
        is_whole = not (self.width % 32 or self.hidden % 32 or self.width % (8 * self.heads))
        return is_whole and self.width // self.heads <= _LARGEST_HEAD

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the tensors that `Weights.read` must give, by their names in a GGUF file."""
        width, hidden = self.width, self.hidden
        layer: dict[str, tuple[int, ...]] = {
            **{f"attn_{each}": (width, width) for each in ("q", "k", "v", "output")},
            **{"ffn_up": (hidden, width), "ffn_down": (width, hidden)},
            **{"attn_output_norm": (width,), "layer_output_norm": (width,)},
        }
        modules = {f"blk.{at}.{name}": layer[name] for at in range(self.layers) for name in layer}
        modules["token_embd_norm"] = (width,)
        weights = {f"{name}.weight": shape for name, shape in modules.items()}
        return weights | {f"{name}.bias": shape[:1] for name, shape in modules.items()}


@dataclass(frozen=True)
class Weights:
    sizes: Sizes
    epsilon: float
    # A row for each token, as it is stored, and ggml's name for that type.
    words: NDArray[Any]
    word_type: str
    # All else that is added to a token's row at each position.
    positions: Floats
    read: Callable[[str], Floats]
    # To which weights and their inputs may be rounded.
    bits: int
    # For each head, what is added to the score of a key at each distance, with 0 in the middle.
    distance_biases: NDArray[np.float16] | None = None
