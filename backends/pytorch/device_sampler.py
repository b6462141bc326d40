"""The engine's sampler as batched tensor operations, so that logits never leave the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from backends.engine.draws import Draw, Drawn
from backends.engine.sampler import LOWEST_LOGPROB, Sampler
from backends.pytorch.devices import upload


def draw_on_device(logits: Tensor, draws: Sequence[Draw]) -> list[Drawn | None]:
    device, logits = logits.device, logits.float()
    tokens = upload([draw.token or 0 for draw in draws], np.int64, device)
    open_rows = [row for row, draw in enumerate(draws) if draw.token is None]
    if open_rows:
        rows = upload(open_rows, np.int64, device)
        tokens[rows] = _sample(logits[rows], [draws[row] for row in open_rows])

    # Token ids are exact in float32, which lets everything come back in one transfer.
    columns = [logits.amax(-1, keepdim=True), tokens[:, None].float()]
    wanted = [draw.logprobs for draw in draws if draw.logprobs is not None]
    most = min(max(wanted, default=0), logits.shape[1])
    if wanted:
        logprobs = logits.log_softmax(-1).clamp_(min=LOWEST_LOGPROB)
        top = logprobs.topk(most)
        columns += [logprobs.gather(1, tokens[:, None]), top.indices.float(), top.values]
    results = torch.cat(columns, 1).cpu().tolist()
    drawn = [_unpack(result, draw, most) for result, draw in zip(results, draws, strict=True)]
    if any(draw.asked for draw in draws):
        _answer(logits, draws, drawn)
    return drawn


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


def _sample(scores: Tensor, draws: list[Draw]) -> Tensor:
    """`scores` is ours to change."""
    samplers = [draw.sampler for draw in draws if draw.sampler is not None]
    _penalise(scores, samplers)
    _mask(scores, draws)
    if all(sampler.is_greedy for sampler in samplers):
        return scores.argmax(-1)
    size = scores.shape[1]
    settings = [
        (1, 0, 1, 1)
        if sampler.is_greedy
        else (each.temperature, each.top_k if 0 < each.top_k < size else 0, each.top_p, each.min_p)
        for sampler in samplers
        for each in [sampler.sampling]
    ]
    temperature, top_k, top_p, min_p = upload(settings, np.float32, scores.device).T[:, :, None]
    weights = scores.sub_(scores.amax(-1, keepdim=True)).div_(temperature).exp_()
    cutoff = min_p
    # Only top_p without top_k needs a row's whole order.
    if needed := max(int(k) or (size if p < 1 else 0) for _, k, p, _ in settings):
        cutoff = torch.maximum(cutoff, _cutoff(weights, needed, top_k.long(), top_p))
    weights *= weights >= cutoff
    return weights.div_(_noise(weights, samplers)).argmax(-1)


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


def _cutoff(weights: Tensor, needed: int, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The lightest weight in each row that top_k and then top_p keep."""
    whole = needed == weights.shape[1]
    head = weights.sort(descending=True).values if whole else weights.topk(needed).values
    by_count = torch.where(top_k > 0, head.gather(1, (top_k - 1).clamp_(min=0)), 0)
    mass = top_p * (weights * (weights >= by_count)).sum(-1, keepdim=True)
    last = (head.cumsum(-1) < mass).sum(-1, keepdim=True).clamp_(max=needed - 1)
    return torch.maximum(by_count, torch.where(top_p < 1, head.gather(1, last), 0))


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
