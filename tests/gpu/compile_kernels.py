"""Compiles the kernels for a compute capability, and prints each one's size and shared memory."""

import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from backends.pytorch import kernels, layer_kernels
from backends.pytorch.attention import Layer
from backends.pytorch.triton_method import block_tokens, constants
from backends.pytorch.triton_ops import row_tile

LLAMA = Layer(32, 8, 128, 0.1)
GEMMA = Layer(8, 4, 256, 0.1, window=4096, softcap=50.0)
SMOL = Layer(9, 3, 64, 0.1)


def attend(layer, dtype, tokens, splits, in_int8=()):
    result = "*fp32" if splits > 1 else f"*{dtype}"
    halves = ("key", "value")
    types = [f"*{dtype}", *("*i8" if half in in_int8 else f"*{dtype}" for half in halves)]
    types += ["*fp16"] * len(in_int8) + ["*i32", "*i64", "*i64", "*i64", result, result]
    fixed = constants(layer, 4 if dtype == "fp32" else 2, tokens, splits)
    fixed |= {f"{half}_scales": None for half in halves if half not in in_int8}
    return kernels.attend, [*types, "fp32", "i32", "i32", "i32"], fixed | {"CELL_HEADS": 16}


def around_attention():
    tile = {name: row_tile(4096)[name] for name in ("ROWS", "COLUMNS")}
    row = {"INPUTS": 4096, "OUTPUTS": 14336, "GATED": True, "ADDS": True} | tile
    heads = {"HEADS": 32, "KV_HEADS": 8, "SIZE": 128, "PADDED_HALF": 64, "BLOCK_HEADS": 8}
    blocks = {"HEADS": 16, "SIZE": 128, "PADDED_BLOCKS": 4, "BLOCK": 32}
    return [
        (layer_kernels.project_row, ["*bf16"] * 5 + ["fp32"], row),
        (layer_kernels.rms_norm, ["*bf16"] * 3 + ["fp32"], {"SIZE": 4096, "PADDED_SIZE": 4096}),
        (layer_kernels.gate, ["*bf16"] * 2, {"SIZE": 14336, "COLUMNS": 1024}),
        (layer_kernels.rotate_and_store, ["*bf16"] * 6 + ["*i64", "fp32"], heads),
        (layer_kernels.store_int8, ["*bf16", "*i8", "*fp16", "*i64", *["i32"] * 3], blocks),
    ]


def main(capability):
    merge = {"HEADS": 32, "SIZE": 128, "PADDED_SIZE": 128, "SPLITS": 16}
    for kernel, types, fixed in [
        attend(LLAMA, "bf16", 1, 16),
        attend(LLAMA, "bf16", block_tokens([LLAMA]), 1),
        attend(GEMMA, "bf16", block_tokens([GEMMA]), 1),
        attend(SMOL, "fp16", 1, 1),
        attend(SMOL, "fp32", 1, 4),
        attend(LLAMA, "bf16", 1, 16, ["key", "value"]),
        attend(GEMMA, "bf16", block_tokens([GEMMA]), 1, ["value"]),
        (kernels.merge, ["*fp32", "*fp32", "*i64", "*bf16"], merge),
        *around_attention(),
    ]:
        given = dict(zip((n for n in kernel.arg_names if n not in fixed), types, strict=True))
        signature = {name: given.get(name, "constexpr") for name in kernel.arg_names}
        source, target = ASTSource(kernel, signature, fixed), GPUTarget("cuda", capability, 32)
        compiled = triton.compile(source, target, {"num_stages": 2})
        print(len(compiled.asm["cubin"]), compiled.metadata.shared)


if __name__ == "__main__":
    main(int(sys.argv[1]))
