"""The engine's sampler as batched tensor operations, so that logits never leave the device."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from backends.engine.draws import Draw, Drawn
from backends.engine.sampler import LOWEST_LOGPROB, Sampler
from backends.pytorch.devices import upload

Search = Callable[[Tensor, Tensor, Tensor], Tensor]


def within_top_p(weights: Tensor, keys: Tensor, masses: Tensor) -> Tensor:
    """In each row, the token of the largest key among those that top_p keeps, with no sort.

    A token is kept if those that outweigh it weigh less than the row's mass. The first tried
    nearly always is. If not, no lighter one is either, so the search goes on among the heavier.
    """
    tokens = keys.argmax(-1)
    rows = torch.arange(len(keys), device=keys.device)
    while len(rows):
        heavier = weights > weights.gather(1, tokens[rows, None])
        above = (weights * heavier).sum(-1)
        [left] = ((above >= masses) & (above > 0)).nonzero(as_tuple=True)
        rows, weights, keys, masses = rows[left], weights[left], keys[left], masses[left]
        tokens[rows] = keys.masked_fill_(~heavier[left], -1).argmax(-1)
    return tokens


def checked_search(device: torch.device) -> Search:
    """The same search as a kernel. Raises if it does not run, or finds other tokens."""
    from backends.pytorch import sampler_kernels

    random = torch.Generator().manual_seed(0)
    weights, noise = torch.empty((2, 4, 10_000)).exponential_(generator=random).to(device)
    masses = weights.sum(-1) * weights.new_tensor([0, 0.02, 0.5, torch.inf])
    search: Search = sampler_kernels.within_top_p
    arguments = weights, weights / noise, masses
    if not torch.equal(search(*arguments), within_top_p(*arguments)):
        raise ArithmeticError("its tokens differ from torch's")
    return search


def draw_on_device(
    logits: Tensor,
    draws: Sequence[Draw],
    search: Search = within_top_p,
    meanwhile: Callable[[Tensor], None] | None = None,
) -> list[Drawn | None]:
    """`meanwhile` is given the tokens, and may queue work that the host will not wait for."""
    device, logits = logits.device, logits.float()
    tokens = upload([draw.token or 0 for draw in draws], np.int64, device)
    open_rows = [row for row, draw in enumerate(draws) if draw.token is None]
    if open_rows:
        rows = upload(open_rows, np.int64, device)
        tokens[rows] = _sample(logits[rows], [draws[row] for row in open_rows], search)

    # Token ids are exact in float32, which lets everything come back in one transfer.
    columns = [logits.amax(-1, keepdim=True), tokens[:, None].float()]
    wanted = [draw.logprobs for draw in draws if draw.logprobs is not None]
    most = min(max(wanted, default=0), logits.shape[1])
    if wanted:
        logprobs = logits.log_softmax(-1).clamp_(min=LOWEST_LOGPROB)
        top = logprobs.topk(most)
        columns += [logprobs.gather(1, tokens[:, None]), top.indices.float(), top.values]
    results = _fetch(torch.cat(columns, 1), meanwhile and partial(meanwhile, tokens)).tolist()
    drawn = [_unpack(result, draw, most) for result, draw in zip(results, draws, strict=True)]
    if any(draw.asked for draw in draws):
        _answer(logits, draws, drawn)
    return drawn


def _fetch(results: Tensor, meanwhile: Callable[[], None] | None) -> Tensor:
    copied = torch.cuda.Event() if meanwhile and results.is_cuda else None  # type: ignore[no-untyped-call]
    on_host = results.to("cpu", non_blocking=copied is not None)
    if copied is not None:
        copied.record()
    if meanwhile:
        meanwhile()
    if copied is not None:
        copied.synchronize()
    return on_host


def _answer(logits: Tensor, draws: Sequence[Draw], drawn: list[Drawn | None]) -> None:
    pairs = [(row, token) for row, draw in enumerate(draws) for token in draw.asked]
    rows, tokens = upload(pairs, np.int64, logits.device).T
    logprobs = logits[rows, tokens] - logits.logsumexp(-1)[rows]
    values = iter(logprobs.clamp_(min=LOWEST_LOGPROB).tolist())
    for draw, result in zip(draws, drawn, strict=True):
        asked = [next(values) for _ in draw.asked]
        if result:
            result.asked = asked


def _unpack(result: list[float], draw: Draw, most: int) -> Drawn | None:
    best, token, *scores = result
    if not np.isfinite(best):
        return None
    if draw.logprobs is None:
        return Drawn(int(token))
    top = zip(map(int, scores[1 : 1 + most]), scores[1 + most :], strict=True)
    return Drawn(int(token), scores[0], list(top)[: draw.logprobs])


def _sample(scores: Tensor, draws: list[Draw], search: Search) -> Tensor:
    """`scores` is ours to change."""
    samplers = [draw.sampler for draw in draws if draw.sampler is not None]
    _penalise(scores, samplers)
    _mask(scores, draws)
    if all(sampler.is_greedy for sampler in samplers):
        return scores.argmax(-1)
    size = scores.shape[1]
    settings = [
        (1, 0, 1, 0)
        if sampler.is_greedy
        else (each.temperature, each.top_k if 0 < each.top_k < size else 0, each.top_p, each.min_p)
        for sampler in samplers
        for each in [sampler.sampling]
    ]
    temperature, top_k, top_p, min_p = upload(settings, np.float32, scores.device).T[:, :, None]
    weights = scores.sub_(scores.amax(-1, keepdim=True)).div_(temperature).exp_()
    if most := max(int(k) for _, k, _, _ in settings):
        lightest = weights.topk(most).values.gather(1, (top_k.long() - 1).clamp_(min=0))
        weights *= weights >= lightest * (top_k > 0)
    noise = _noise(weights, samplers)
    keys = torch.div(weights, noise, out=noise)
    if any(least for *_, least in settings):
        keys *= weights >= min_p
    if all(p == 1 for _, _, p, _ in settings):
        return keys.argmax(-1)
    masses = torch.where(top_p[:, 0] < 1, top_p[:, 0] * weights.sum(-1), torch.inf)
    return search(weights, keys, masses)


def _penalise(scores: Tensor, samplers: list[Sampler]) -> None:
    flat, size, device = scores.view(-1), scores.shape[1], scores.device
    repeating = [(row, each) for row, each in enumerate(samplers) if len(each.repeated)]
    if repeating:
        places = np.concatenate([row * size + each.repeated for row, each in repeating])
        penalties = np.repeat(
            [each.sampling.repetition_penalty for _, each in repeating],
            [len(each.repeated) for _, each in repeating],
        )
        where, penalty = upload(places, np.int64, device), upload(penalties, np.float32, device)
        seen = flat[where]
        flat[where] = torch.where(seen > 0, seen / penalty, seen * penalty)
    if offset_places := [row * size + t for row, each in enumerate(samplers) for t in each.offsets]:
        amounts = [amount for each in samplers for amount in each.offsets.values()]
        flat[upload(offset_places, np.int64, device)] += upload(amounts, np.float32, device)


def _mask(scores: Tensor, draws: list[Draw]) -> None:
    if masked := {row: draw.mask for row, draw in enumerate(draws) if draw.mask is not None}:
        device = scores.device
        packed = upload(
            np.frombuffer(bytearray().join(masked.values()), np.uint8), np.uint8, device
        )
        bits = packed.view(len(masked), -1, 1) >> torch.arange(8, dtype=torch.uint8, device=device)
        banned = (bits & 1).flatten(1)[:, : scores.shape[1]] == 0
        rows = upload(list(masked), np.int64, device)
        scores[rows] = scores[rows].masked_fill_(banned, -torch.inf)


def _noise(like: Tensor, samplers: list[Sampler]) -> Tensor:
    """The largest weight over exponential noise wins in proportion to its weight."""
    noise = torch.empty_like(like).exponential_()
    for row, sampler in enumerate(samplers):
        if sampler.is_greedy:
            noise[row].fill_(1)
        elif sampler.sampling.seed is not None:
            seed = int(sampler.random().integers(2**63))
            noise[row].exponential_(generator=torch.Generator(like.device).manual_seed(seed))
    return noise.clamp_(min=1e-30)
