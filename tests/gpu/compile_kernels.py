"""Compiles the kernels for a compute capability, and prints each one's size and shared memory."""

import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from backends.pytorch import expert_kernels, kernels, layer_kernels, recurrence_kernels
from backends.pytorch.attention import Layer
from backends.pytorch.triton_method import block_tokens, constants
from backends.pytorch.triton_ops import row_tile

LLAMA = Layer(32, 8, 128, 0.1)
GEMMA = Layer(8, 4, 256, 0.1, window=4096, softcap=50.0)
SMOL = Layer(9, 3, 64, 0.1)
GPT_OSS = Layer(64, 8, 64, 0.1, window=128, sinks=True)


def attend(layer, dtype, tokens, splits, in_int8=(), horizons=False):
    result = "*fp32" if splits > 1 else f"*{dtype}"
    halves = ("key", "value")
    types = [f"*{dtype}", *("*i8" if half in in_int8 else f"*{dtype}" for half in halves)]
    types += ["*fp16"] * len(in_int8) + ["*fp32"] * bool(layer.sinks)
    types += ["*i32", *["*i64"] * (3 + horizons), result, result]
    fixed = constants(layer, 4 if dtype == "fp32" else 2, tokens, splits)
    fixed |= {f"{half}_scales": None for half in halves if half not in in_int8}
    fixed |= {
        name: None for name, has in (("sinks", layer.sinks), ("horizons", horizons)) if not has
    }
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


def states_and_experts():
    """Qwen3.5's and Granite 4's recurrences, and gpt-oss's experts for a few tokens and for many."""
    scan = ["*fp32"] * 2 + ["*bf16", "*fp32", "*bf16", "*fp32", "*bf16", *["*i64"] * 3, "i32"]
    rules = [(16, 128, 48, 128, 256, True), (1, 128, 128, 64, 256, False)]
    product = ["*bf16", "*bf16", "*i32", "*bf16", *["i32"] * 3]
    return [
        *((recurrence_kernels.scan, scan, recurrence_kernels.constants(*each)) for each in rules),
        *(
            (expert_kernels.multiply, product, expert_kernels.constants(rows, 32, 2880, 5760, 2))
            for rows in (4, 8192)
        ),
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
        attend(GPT_OSS, "bf16", 1, 16),
        attend(GEMMA, "bf16", block_tokens([GEMMA]), 1, horizons=True),
        *around_attention(),
        *states_and_experts(),
    ]:
        given = dict(zip((n for n in kernel.arg_names if n not in fixed), types, strict=True))
        signature = {name: given.get(name, "constexpr") for name in kernel.arg_names}
        source, target = ASTSource(kernel, signature, fixed), GPUTarget("cuda", capability, 32)
        compiled = triton.compile(source, target, {"num_stages": 2})
        print(len(compiled.asm["cubin"]), compiled.metadata.shared)


if __name__ == "__main__":
    main(int(sys.argv[1]))
