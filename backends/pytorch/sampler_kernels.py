# mypy: ignore-errors
"""The search of `device_sampler.within_top_p` as one kernel, so that the host need not wait."""

import triton
import triton.language as tl

CONSTANTS = {"BLOCK": 8192, "num_warps": 16}


def within_top_p(weights, keys, masses):
    tokens = keys.argmax(-1)
    search[(len(tokens),)](weights, keys, masses, tokens, weights.shape[1], **CONSTANTS)
    return tokens


@triton.jit
def search(weights, keys, masses, tokens, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    token, mass = tl.load(tokens + row).to(tl.int32), tl.load(masses + row)
    searching = mass < float("inf")
    while searching:
        weight = tl.load(weights + row * SIZE + token)
        sums = tl.zeros([BLOCK], tl.float32)
        best = tl.full([BLOCK], -1.0, tl.float32)
        winners = tl.zeros([BLOCK], tl.int32)
        for at in range(0, SIZE, BLOCK):
            columns = at + tl.arange(0, BLOCK)
            others = tl.load(weights + row * SIZE + columns, mask=columns < SIZE, other=0.0)
            rivals = tl.load(keys + row * SIZE + columns, mask=columns < SIZE, other=-1.0)
            sums += tl.where(others > weight, others, 0.0)
            wins = (others > weight) & (rivals > best)
            best, winners = tl.where(wins, rivals, best), tl.where(wins, columns, winners)
        above = tl.sum(sums, 0)
        searching = (above >= mass) & (above > 0)
        token = tl.where(searching, tl.max(tl.where(best == tl.max(best, 0), winners, 0), 0), token)
    tl.store(tokens + row, token)
