"""Compiles the kernels for a compute capability, and prints each one's size and shared memory."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from backends.pytorch import (
    expert_kernels,
    kernels,
    layer_kernels,
    recurrence_kernels,
    sampler_kernels,
)
from backends.pytorch.attention import Layer
from backends.pytorch.quantized import kernels as quantized
from backends.pytorch.quantized.matrix import Matrix
from backends.pytorch.quantized.products import tile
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
    sizes = {name: row_tile(4096)[name] for name in ("ROWS", "COLUMNS")}
    row = {"INPUTS": 4096, "OUTPUTS": 14336, "GATED": True, "ADDS": True} | sizes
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
    """Qwen3.5's and Granite 4's recurrences, and gpt-oss's experts for few tokens and for many."""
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


def on_quantized(fp8):
    """Each kind of code and each kernel at least once, with the tiles that `Kernels` gives."""

    def held(kind, inputs, group, types, rows, columns):
        codes = torch.empty(1, inputs // (2 if kind.endswith("4") else 1))
        fixed = tile(Matrix(kind, codes, torch.empty(1, inputs // group), group), rows, columns)
        absent = {
            n: None for n, each in zip(("zeros", "table"), types[2:], strict=True) if not each
        }
        return list(filter(None, types)), fixed | absent | {"OUTPUTS": 4096}

    def row(*matrix, columns, order=False):
        types, fixed = held(*matrix, 4, columns)
        fixed |= {"GATED": True, "ADDS": True} | ({} if order else {"order": None})
        return (
            quantized.project_row,
            ["*bf16", *types, *["*i32"] * order, *["*bf16"] * 3, "fp32"],
            fixed,
        )

    def product(*matrix, rows, tokens, experts=1):
        types, fixed = held(*matrix, rows, 128)
        fixed |= {"EXPERTS": experts, "TOKENS": tokens} | ({"ends": None} if experts == 1 else {})
        return (
            quantized.product,
            ["*bf16", *types, *["*i32"] * (experts > 1), "*bf16", "i32"],
            fixed,
        )

    by_row = "fp8", 14336, 14336, [fp8, "*fp32", None, None]
    int4 = "int4", 4096, 64, ["*i32", "*bf16", "*i8", None]
    nf4_types, nf4 = held("table4", 4096, 64, ["*i32", "*fp32", None, "*fp32"], 4, 1024)
    return [
        row(*by_row, columns=2048),
        product(*int4, rows=64, tokens=64),
        row(*int4, columns=4096, order=True),
        product("int8", 4096, 4096, ["*i8", "*fp32", None, None], rows=32, tokens=16),
        product("mxfp4", 2880, 32, ["*i32", "*u8", None, None], rows=64, tokens=16, experts=32),
        (quantized.unpack, [*nf4_types, "*bf16"], nf4),
        (sampler_kernels.search, ["*fp32"] * 3 + ["*i64"], {"SIZE": 128256, "BLOCK": 2048}),
    ]


def in_fp8():
    """Triton has the type only from compute capability 8.9."""
    kernel, types, fixed = attend(LLAMA, "bf16", 1, 16)
    rotate, given, heads = around_attention()[3]
    sizes = {"SIZE": 14336, "PADDED_SIZE": 16384}
    return [
        (kernel, [types[0], "*fp8e4nv", "*fp8e4nv", *types[3:]], fixed),
        (rotate, [*given[:5], "*fp8e4nv", *given[6:]], heads),
        (quantized.round_to_fp8, ["*bf16", "*fp8e4nv", "*fp32"], sizes),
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
        # Before 8.9, only the reading of FP8 and the tensor cores' instructions differ.
        *(on_quantized("*i8") + in_fp8() if capability >= 89 else on_quantized("*u8")[:2]),
    ]:
        given = dict(zip((n for n in kernel.arg_names if n not in fixed), types, strict=True))
        signature = {name: given.get(name, "constexpr") for name in kernel.arg_names}
        source, target = ASTSource(kernel, signature, fixed), GPUTarget("cuda", capability, 32)
        compiled = triton.compile(source, target, {"num_stages": 2})
        print(len(compiled.asm["cubin"]), compiled.metadata.shared)


if __name__ == "__main__":
    main(int(sys.argv[1]))
