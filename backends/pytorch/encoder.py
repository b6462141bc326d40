"""The Encoder over a transformers model."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backends.engine.sampler import Floats
from backends.errors import BackendError
from backends.pytorch.devices import is_out_of_memory, upload


class TorchEncoder:
    use_threads = staticmethod(torch.set_num_threads)

    def __init__(self, model: Any, pooling: str, batch_tokens: int | None) -> None:
        on_cpu = model.device.type == "cpu"
        self.batch_tokens = batch_tokens or (2048 if on_cpu else 16384)
        self.batch_inputs = 512
        self._model = model
        self._pooling = pooling
        # RoBERTa and MPNet number their positions by telling padding from text.
        self._padding: int = getattr(model.config, "pad_token_id", None) or 0
        # About what one more pass costs, in tokens of padding.
        self._pass_cost = 24 if on_cpu else 2048

    @torch.inference_mode()
    def encode(self, inputs: Sequence[Sequence[int]]) -> Floats:
        order = sorted(range(len(inputs)), key=lambda position: -len(inputs[position]))
        try:
            vectors: Floats = self._encode_sorted([inputs[at] for at in order]).cpu().numpy()
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise BackendError("the device ran out of memory; lower `batch_tokens`") from error
            raise
        return vectors[np.argsort(order)]

    def _encode_sorted(self, inputs: list[Sequence[int]]) -> Tensor:
        return torch.cat(list(map(self._encode_group, self._like_lengths(inputs))))

    def _like_lengths(self, inputs: list[Sequence[int]]) -> Iterator[list[Sequence[int]]]:
        """`inputs` is longest first. A new pass starts when padding has cost as much as one."""
        group: list[Sequence[int]] = []
        padding = 0
        for tokens in inputs:
            padding += len(group[0]) - len(tokens) if group else 0
            if padding > self._pass_cost:
                yield group
                group, padding = [], 0
            group.append(tokens)
        yield group

    def _pad(self, group: list[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """The ids, and which of them are not padding."""
        device, width = self._model.device, len(group[0])
        padded = [[*tokens, *[self._padding] * (width - len(tokens))] for tokens in group]
        lengths = upload(list(map(len, group)), np.int64, device)[:, None]
        return upload(padded, np.int64, device), torch.arange(width, device=device) < lengths

    def _encode_group(self, group: list[Sequence[int]]) -> Tensor:
        ids, mask = self._pad(group)
        device, lengths = ids.device, mask.sum(1, keepdim=True)
        output = self._model(input_ids=ids, attention_mask=mask.long())
        states: Tensor = output.last_hidden_state.float()
        if self._pooling == "cls":
            return states[:, 0]
        if self._pooling == "last":
            return states[torch.arange(len(group), device=device), lengths[:, 0] - 1]
        return (states * mask[..., None]).sum(1) / lengths


class CrossEncoder(TorchEncoder):
    """Gives a vector of one number, the score, for a query and a document."""

    def __init__(self, model: Any, second_segment: int, batch_tokens: int | None) -> None:
        super().__init__(model, "rank", batch_tokens)
        self._second = second_segment

    def _encode_group(self, group: list[Sequence[int]]) -> Tensor:
        ids, mask = self._pad(group)
        inputs = {"input_ids": ids}
        if self._second:
            inputs = {"input_ids": ids % self._second, "token_type_ids": ids // self._second}
        scores: Tensor = self._model(**inputs, attention_mask=mask.long()).logits
        return scores.float()
