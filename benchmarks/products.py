"""Our matrix products against ggml's own, for each type and number of tokens, on one core.

    python -m benchmarks.products

Each figure is our speed-up. ggml repacks the types that it would repack in a model.
"""

import argparse
import statistics
import time

import numpy as np
from gguf import GGMLQuantizationType as Type

from backends.llamacpp.library import kernels
from benchmarks.ggml_products import Products
from benchmarks.random_blocks import TYPES, random_rows

SIDE = 2048
TOKENS = (1, 2, 3, 4, 5, 8, 9, 12, 13, 16, 17, 32, 33, 64)
_REPACKED = (Type.Q4_0, Type.Q4_K, Type.IQ4_NL, Type.MXFP4)


def seconds(products: Products, instructions: str) -> float:
    with kernels.limited_to(instructions):
        start = time.perf_counter()
        products.compute(1)
        return time.perf_counter() - start


def speed_ups(kind: Type, sets: list[str], arguments: argparse.Namespace) -> list[list[float]]:
    """By number of tokens, and then by instruction set."""
    random = np.random.default_rng(0)
    weights, found = np.tile(random_rows(kind, 64, SIDE, random), (SIDE // 64, 1)), []
    # Copies take turns, so that none is still in a cache when it is read again.
    copies = max(1, arguments.megabytes * 10**6 // weights.nbytes)
    with (
        Products(weights, kind, SIDE, "CPU_PACKED", copies) as ours,
        Products(weights, kind, SIDE, "CPU_REPACK" if kind in _REPACKED else "CPU", copies) as ggml,
    ):
        for tokens in arguments.tokens:
            inputs = random.standard_normal((tokens, SIDE), np.float32)
            ours.prepare(inputs)
            ggml.prepare(inputs)
            rounds = [
                [seconds(ggml, "off") / seconds(ours, each) for each in sets]
                for _ in range(arguments.rounds)
            ]
            found.append([statistics.median(each) for each in zip(*rounds, strict=True)])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=[kind.name for kind in TYPES])
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--instructions", nargs="+", choices=kernels.usable, default=kernels.usable)
    parser.add_argument("--megabytes", type=int, default=128, help="of weights, for each side")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    sets = list(arguments.instructions)
    print(f"| Type | Instructions | {' | '.join(map(str, arguments.tokens))} | Least |")
    print(f"|---|---|{'---|' * len(arguments.tokens)}---|")
    for name in arguments.types:
        columns = zip(*speed_ups(Type[name], sets, arguments), strict=True)
        for instructions, gains in zip(sets, columns, strict=True):
            cells = " | ".join(f"{gain:.1f}" for gain in gains)
            print(f"| {name} | {instructions} | {cells} | {min(gains):.2f} |", flush=True)


if __name__ == "__main__":
    main()
