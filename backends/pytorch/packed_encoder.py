"""An Encoder for BERT's family that puts all of a pass's inputs in one row, with no padding.

On a CPU, an embedder's time goes to its matrix products, and these are quickest when they are
large and hold nothing but real tokens. Only attention takes the inputs apart again.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from backends.pytorch.encoder import TorchEncoder

_NAME = "hearthgate-packed"
_FAMILY = ("bert", "roberta", "xlm-roberta")


def can_pack(model: Any) -> bool:
    is_stock = type(model).__module__.startswith("transformers.models.")
    is_plain = getattr(model.config, "position_embedding_type", "absolute") == "absolute"
    if not (is_stock and is_plain and model.config.model_type in _FAMILY):
        return False
    return model.device.type == "cpu" and not model.config.is_decoder


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *_: Any,
    runs: list[tuple[int, int]],
    **options: Any,
) -> tuple[Tensor, None]:
    """`runs` has a count of inputs and their common length, for each stretch of the row."""
    sizes = [count * length for count, length in runs]
    parts = zip(
        runs, *(torch.split(each[0], sizes, 1) for each in (query, key, value)), strict=True
    )
    results = []
    for run, *stretch in parts:
        own_query, own_key, own_value = (each.unflatten(1, run).transpose(0, 1) for each in stretch)
        mixed = scaled_dot_product_attention(
            own_query, own_key, own_value, scale=options.get("scaling")
        )
        results.append(mixed.transpose(1, 2).flatten(0, 1))
    return torch.cat(results)[None], None


AttentionInterface.register(_NAME, _attention)


class PackedEncoder(TorchEncoder):
    def __init__(self, model: Any, pooling: str, batch_tokens: int | None) -> None:
        super().__init__(model, pooling, batch_tokens or 1024)
        model.set_attn_implementation(_NAME)
        self._counts_from = model.embeddings.position_embeddings.padding_idx

    def _encode_sorted(self, inputs: list[Sequence[int]]) -> Tensor:
        lengths = list(map(len, inputs))
        ids = torch.tensor([token for tokens in inputs for token in tokens])
        output = self._model(
            input_ids=ids[None],
            position_ids=torch.cat(list(map(self._positions, torch.split(ids, lengths))))[None],
            token_type_ids=torch.zeros_like(ids)[None],
            runs=[(len(list(run)), length) for length, run in groupby(lengths)],
        )
        states = output.last_hidden_state[0].float().split(lengths)
        if self._pooling == "mean":
            return torch.stack([each.mean(0) for each in states])
        return torch.stack([each[0 if self._pooling == "cls" else -1] for each in states])

    def _positions(self, ids: Tensor) -> Tensor:
        if self._counts_from is None:
            return torch.arange(len(ids))
        # RoBERTa counts on from its padding index, and does not count padding.
        is_text = ids != self._counts_from
        positions: Tensor = is_text.cumsum(0) * is_text + self._counts_from
        return positions
