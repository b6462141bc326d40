"""Runs a transformers model's own vision tower, and puts what it gives into a packed pass."""

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from backends.artifacts.checkpoint import Checkpoint
from backends.base import Detail
from backends.engine.runtime import Chunk, Tile
from backends.errors import RequestError
from backends.pytorch.packing import ONLY_IN_WINDOWS
from backends.pytorch.picture_processor import PictureProcessor, load_processor
from backends.pytorch.seeing import obstacle
from backends.spec import ModelSpec
from backends.system.logs import one_line

_KEPT_LAYOUTS = 256


def load_tower(spec: ModelSpec, folder: Path, model: Any) -> tuple["VisionTower | None", str]:
    """For a model that was trained to see. If it gets none, the second part says why."""
    if why_blind := obstacle(spec, Checkpoint(folder)):
        return None, why_blind
    return VisionTower(model, load_processor(folder, model.config)), ""


class VisionTower:
    def __init__(self, model: Any, processor: Any) -> None:
        self._model, self._process = model, PictureProcessor(processor, model.config)
        self._features = model.base_model.get_image_features
        self._has_mrope = hasattr(model.base_model, "get_rope_index")
        # A layout depends on the size alone, and one screen's shots all have the same.
        self._layout = lru_cache(_KEPT_LAYOUTS)(self._lay_out)
        self._thread = threading.local()
        model.set_attn_implementation({"vision_config": "sdpa"})
        for module in set(model.base_model.modules()) - set(model.get_decoder().modules()):
            if not any(module.children()):
                module.register_forward_pre_hook(lambda *_: self._thread.pause())

    def lay_out(self, picture: Image.Image, detail: Detail) -> list[int | Tile]:
        return self._layout(picture.size, detail)

    def encode(
        self, picture: Image.Image, detail: Detail, pause: Callable[[], None]
    ) -> Iterator[Tensor]:
        """For each token: its embedding, then what Qwen3-VL adds after each of its first layers."""
        sizes = [part.tokens for part in self.lay_out(picture, detail) if isinstance(part, Tile)]
        _, inputs = self._process(picture, detail)
        wanted = inspect.signature(self._features).parameters
        inputs = {name: value for name, value in inputs.items() if name in wanted}
        self._thread.pause = pause
        pause()
        if inputs["pixel_values"].shape[:-3] == (1, len(sizes)):
            for at in range(len(sizes)):
                yield self._embed({name: each[:, at : at + 1] for name, each in inputs.items()})
        else:
            yield from torch.split(self._embed(inputs), sizes)

    @contextmanager
    def inputs(
        self, chunks: Sequence[Chunk], tokens: Tensor, positions: Tensor
    ) -> Iterator[dict[str, Tensor]]:
        """Hooks put the embeddings in, as some models need the tokens' ids for more than those."""
        at, rows = _image_rows(chunks)
        at = at.to(tokens.device)
        with ExitStack() as hooks:
            table, layers = self._model.get_input_embeddings(), self._model.get_decoder().layers
            hooks.enter_context(table.register_forward_hook(partial(_put, at, rows[:, 0])))
            for layer, added in zip(layers, rows.unbind(1)[1:], strict=False):
                hooks.enter_context(layer.register_forward_hook(partial(_add, at, added)))
            yield {
                # Gemma 4 reads an image's ids as padding.
                "input_ids": tokens.index_fill(1, at, getattr(table, "padding_idx", None) or 0),
                "position_ids": _mrope(chunks).to(positions) if self._has_mrope else positions,
            }

    def _lay_out(self, size: tuple[int, int], detail: Detail) -> list[int | Tile]:
        try:
            tokens, inputs = self._process(Image.new("RGB", size), detail)
        except ValueError as error:
            raise RequestError(f"is refused by the model's processor: {one_line(error)}") from error
        layout: list[int | Tile] = []
        for token, run in groupby(tokens):
            count, is_image = len(list(run)), token == self._model.config.image_token_id
            layout += [self._tile(count, inputs)] if is_image else [token] * count
        return layout

    def _tile(self, count: int, inputs: dict[str, Any]) -> Tile:
        config = self._model.config
        if getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision":
            return Tile(count, count, is_causal=False, grid=ONLY_IN_WINDOWS)
        if not self._has_mrope:
            return Tile(count, count, is_causal=config.model_type != "gemma3")
        merged = config.vision_config.spatial_merge_size
        rows, columns = (inputs["image_grid_thw"][0, 1:] // merged).tolist()
        return Tile(count, max(rows, columns), grid=(rows, columns))

    @torch.inference_mode()
    def _embed(self, inputs: dict[str, Tensor]) -> Tensor:
        device, dtype = self._model.device, self._model.dtype
        given = {
            n: t.to(device, dtype if t.is_floating_point() else None) for n, t in inputs.items()
        }
        output = self._features(**given, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or [])]
        return torch.stack([torch.cat(list(level)) for level in levels], 1).to(dtype)


def _image_rows(chunks: Sequence[Chunk]) -> tuple[Tensor, Tensor]:
    """The places of the images' tokens in the pass, and their embeddings."""
    places, rows, offset = list[int](), [], 0
    for chunk in chunks:
        for placed in chunk.tiles:
            start = placed.start - chunk.start
            first, end = max(start, 0), min(start + placed.tile.tokens, len(chunk.tokens))
            places += range(offset + first, offset + end)
            rows.append(placed.embeddings[first - start : end - start])
        offset += len(chunk.tokens)
    return torch.tensor(places), torch.cat(rows)


def _mrope(chunks: Sequence[Chunk]) -> Tensor:
    """Time, row and column, as [3, 1, tokens]. All three count up along a text."""
    parts = []
    for chunk in chunks:
        index, lag = torch.arange(chunk.start, chunk.start + len(chunk.tokens)), chunk.lag
        positions = (index - lag).repeat(3, 1)
        for placed in chunk.tiles:
            tile, own, columns = placed.tile, index - placed.start, placed.tile.grid[1]
            within = torch.stack([0 * own, own // columns, own % columns]) + placed.start - lag
            lag += tile.tokens - tile.positions
            onward = torch.where(own < tile.tokens, within, index - lag)
            positions = torch.where(own < 0, positions, onward)
        parts.append(positions)
    return torch.cat(parts, 1)[:, None]


def _put(at: Tensor, rows: Tensor, _module: object, _inputs: object, output: Tensor) -> Tensor:
    return output.index_copy(1, at, rows[None])


def _add(at: Tensor, rows: Tensor, _module: object, _inputs: object, output: Tensor) -> Tensor:
    return output.index_add(1, at, rows[None])
