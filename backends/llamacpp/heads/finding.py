"""Finds a model's draft head, in its own file or in one beside it, and says what it takes."""

import logging
import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from backends.artifacts import hub
from backends.errors import LoadError
from backends.llamacpp.inventory import is_whole
from backends.llamacpp.library import lib
from backends.llamacpp.model import GGUFModel
from backends.planning.shape import Shape
from backends.spec import ModelSpec

log = logging.getLogger(__name__)

# libllama aborts on a head that it has no graph for. Of those that it has, these are tested here.
TESTED = ("deepseek2", "gemma4", "glm4moe", "qwen35", "qwen35moe")
UNTESTED = (
    *("bailingmoe3", "cohere2moe", "deepseek32", "glm-dsa", "hy_v3", "mellum", "mimo2"),
    *("nemotron_h_moe", "qwen3next", "step35", "xing4_0"),
)
# Its batches are a quarter of the model's.
_SCRATCH_FACTOR = 1.25


class HeadFile(NamedTuple):
    path: Path
    size_bytes: int
    has_cache: bool

    def added_to(self, shape: Shape) -> Shape:
        """It runs after the last layer, with a cache as large as any layer's."""
        *layers, last = shape.layers
        own = max(shape.layers, key=lambda layer: sum(each.per_token for each in layer.caches))
        return replace(
            shape,
            layers=(*layers, replace(last, caches=last.caches + own.caches * self.has_cache)),
            output_weights=shape.output_weights + self.size_bytes,
            scratch=shape.scratch.scaled(_SCRATCH_FACTOR),
        )


def find_head(dry: GGUFModel, spec: ModelSpec, home: Path, *, fetch: bool) -> HeadFile | None:
    """Only a head that was asked for must be there, and fit."""
    if spec.draft_head is False or spec.draft_model or not spec.draft_tokens:
        return None
    if spec.draft_head is None and dry.architecture not in TESTED:
        return None
    try:
        return _find(dry, spec, home, fetch)
    except LoadError as error:
        if spec.draft_head:
            raise LoadError(f"its `draft_head`: {error}") from error
        log.warning("%s will do without its draft head: %s", spec.parsed_source.name, error)
        return None


def _find(dry: GGUFModel, spec: ModelSpec, home: Path, fetch: bool) -> HeadFile | None:
    if dry.architecture not in TESTED + UNTESTED:
        raise LoadError(f"heads are not run for the architecture {dry.architecture}")
    if isinstance(spec.draft_head, str):
        return _apart(Path(spec.draft_head).expanduser(), dry)
    if size := _own_bytes(dry):
        return HeadFile(dry.path, size, has_cache=True)
    if path := hub.find_head(spec.parsed_source, home):
        if fetch:
            hub.fetch_companion(spec.parsed_source, home, path)
        return _apart(path, dry) if fetch or path.exists() else None
    if spec.draft_head:
        raise LoadError("the model has none, and no mtp-*.gguf file is beside it")
    return None


def _own_bytes(model: GGUFModel) -> int:
    """Files often count a head's layers and yet leave them out."""
    first = lib.llama_model_n_layer(model.handle)
    if all(each.name != f"blk.{first}.nextn.eh_proj.weight" for each in model.tensors):
        return 0
    blocks = ((re.match(r"blk\.(\d+)", each.name), each.size_bytes) for each in model.tensors)
    return sum(size for block, size in blocks if block and int(block[1]) >= first)


def _apart(path: Path, model: GGUFModel) -> HeadFile:
    if not is_whole(path):
        raise LoadError(f"{path} is missing, damaged, or not a GGUF file")
    with closing(GGUFModel(path, dry=True, with_head=True)) as head:
        is_assistant = head.architecture.endswith("-assistant")
        if not (is_assistant or _own_bytes(head)):
            raise LoadError(f"{path} holds no draft head")
        if (theirs := _kind(head)) != (ours := _kind(model)):
            raise LoadError(f"{path} is for {theirs}, and not for {ours}")
        return HeadFile(path, sum(each.size_bytes for each in head.tensors), not is_assistant)


def _kind(model: GGUFModel) -> str:
    width = lib.llama_model_n_embd_out(model.handle)
    architecture = model.architecture.removesuffix("-assistant")
    return f"{architecture} of width {width} with {model.vocab_size} tokens"
