"""Valid blocks of any type of weights, of random bits. Quantising real values takes far longer."""

import numpy as np
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

# Where a block has its float16 scales. Any bits are valid in the rest of it.
_SCALES = {
    **dict.fromkeys((Type.Q4_0, Type.Q5_0, Type.Q8_0, Type.IQ4_NL, Type.IQ4_XS), slice(0, 2)),
    **dict.fromkeys((Type.Q4_1, Type.Q5_1, Type.Q4_K, Type.Q5_K), slice(0, 4)),
    **dict.fromkeys((Type.Q3_K, Type.Q6_K), slice(-2, None)),
}
FLOATS = (Type.F16, Type.BF16)
TYPES = (*_SCALES, Type.MXFP4, *FLOATS)


def random_rows(
    kind: Type, rows: int, width: int, random: np.random.Generator, size: float = 0.02
) -> NDArray[np.uint8]:
    """The weights' root mean square is about `size`."""
    if kind in FLOATS:
        values = random.standard_normal((rows, width), np.float32) * size
        return quants.quantize(values, kind).view(np.uint8)
    values_per_block, block_bytes = GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (rows * width // values_per_block, block_bytes), np.uint8)
    if kind == Type.MXFP4:
        blocks[:, 0] = 126 + round(np.log2(size)) + blocks[:, 0] % 2
    else:
        scales = blocks[:, _SCALES[kind]].view(np.float16)
        scales[:] = 1
        scale = size / np.sqrt(np.mean(quants.dequantize(blocks[:64], kind) ** 2))
        # Both of a block's scales have one sign, which keeps the mean of a row near zero.
        signs = random.choice([-1, 1], (len(blocks), 1))
        scales[:] = scale * signs * random.uniform(0.5, 1.5, scales.shape)
    return blocks.reshape(rows, -1)
