"""Finds each quantised weight's place in a model, and puts it there once the rest has loaded."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from backends.errors import LoadError
from backends.pytorch.experts import grouped_forward
from backends.pytorch.quantized.grouping import quantized_weights
from backends.pytorch.quantized.hook import Wanted
from backends.pytorch.quantized.layers import QuantizedLinear
from backends.pytorch.quantized.matrix import Matrix, join, stack
from backends.pytorch.quantized.reading import read_matrix
from backends.pytorch.quantized.schemes import Scheme, is_rounded_at_load, label_of
from backends.system.logs import one_line

_CODE_TYPES = ("F8", "I8", "U8")
_EXPERTS = ("gate_up_proj", "up_proj", "down_proj")
# What transformers may do to a stored weight on its way in, that can be done to codes too.
_STACKINGS = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


@dataclass
class _Place:
    """A parameter that can be held quantised."""

    shape: torch.Size
    # Whether the model has it as [inputs, outputs].
    is_transposed: bool
    # For each expert, or under None for a whole weight: the stored ones whose outputs it has.
    sources: dict[int | None, dict[int, str]] = field(default_factory=lambda: defaultdict(dict))

    @property
    def upright(self) -> tuple[int, ...]:
        *stacked, rows, columns = self.shape
        return (*stacked, columns, rows) if self.is_transposed else tuple(self.shape)


class Loading:
    def __init__(
        self,
        skeleton: Any,
        stored: dict[str, Any],
        scheme: Scheme | None,
        rounding: str | None,
        device: torch.device,
    ) -> None:
        """`skeleton` is the model without its weights, and `stored` its tensors, not yet read."""
        self._stored, self._scheme, self._device = stored, scheme, device
        self._weights = quantized_weights(stored)
        if self._weights and not scheme:
            name = next(iter(self._weights))
            raise LoadError(f"{name} is quantised, but config.json has no `quantization_config`")
        taken = {name for parts in self._weights.values() for name in parts.values()}
        # What transformers is to load.
        self.state = {name: each for name, each in stored.items() if name not in taken}
        for name, tensor in self.state.items() if scheme else ():
            if name.endswith(("weight", "_proj")) and tensor.get_dtype().startswith(_CODE_TYPES):
                raise LoadError(f"{name} is quantised, and has no scales by any name that we know")
        self._places = _places(skeleton)
        if self._weights:
            self._assign(skeleton)
        self._places = {
            name: place
            for name, place in self._places.items()
            if place.sources or (rounding and is_rounded_at_load(name, place.shape))
        }
        transposed = {name: place.is_transposed for name, place in self._places.items()}
        # The `quantization_config` to load it with.
        self.wanted = Wanted(transposed, rounding) if transposed else None
        self._label = label_of(scheme, rounding)

    def finish(self, model: Any) -> None:
        if not self._places:
            return
        quantizer, dtype = model.hf_quantizer, model.dtype
        model.quantization_label = self._label
        if quantizer.failure:
            raise quantizer.failure
        for name, place in self._places.items():
            matrix = self._gather(place) if place.sources else quantizer.matrices.pop(name)
            if matrix.shape != place.upright:
                raise LoadError(f"{name} is {matrix.shape}, and its config says {place.upright}")
            _install(model, name, matrix, dtype)

    def _assign(self, skeleton: Any) -> None:
        """Stored names lead to the model's by transformers' own rules."""
        rules = get_model_conversion_mapping(skeleton)
        renamings = [each for each in rules if isinstance(each, WeightRenaming)]
        converters = [each for each in rules if isinstance(each, WeightConverter)]
        known, prefix = skeleton.state_dict(), skeleton.base_model_prefix
        for name in self._weights:
            target, pattern = rename_source_key(name, renamings, converters, prefix, known)
            if target not in known:
                target, pattern = rename_source_key(name, [], [], prefix, known)
            converter = next((c for c in converters if pattern in c.source_patterns), None)
            if target in self._places:
                self._add_source(self._places[target], name, converter, pattern)
            elif target in known and converter:
                raise _unreadable(name)
            elif target in known:
                # A table or a router, which the model reads as a tensor.
                self.state[name] = self._read(name).dense(known[target].dtype)
        for target, place in self._places.items():
            if set(place.sources) not in (set(), {None}, set(range(place.shape[0]))):
                raise LoadError(f"only some of the experts in {target} are there and quantised")

    def _add_source(self, place: _Place, name: str, converter: Any, pattern: str | None) -> None:
        steps = [type(each).__name__ for each in converter.operations] if converter else []
        expert = re.search(r"experts\.(\d+)\.", name)
        if steps in _STACKINGS and expert and not place.is_transposed:
            place.sources[int(expert[1])][converter.source_patterns.index(pattern)] = name
            self.state[name] = torch.empty(0, 0)
        elif not steps or (steps == ["Transpose"] and len(place.shape) == 3):
            place.sources[None][0] = name
            self.state[name] = torch.empty([0] * len(place.shape))
        else:
            raise _unreadable(name)

    def _gather(self, place: _Place) -> Matrix:
        if None in place.sources:
            return self._read(place.sources[None][0], place)
        experts = [place.sources[index] for index in range(place.shape[0])]
        return stack([join([self._read(each[at]) for at in sorted(each)]) for each in experts])

    def _read(self, name: str, place: _Place | None = None) -> Matrix:
        assert self._scheme
        parts: dict[str, Tensor] = {
            role: self._stored[each][...].to(self._device)
            for role, each in self._weights[name].items()
        }
        codes = parts.get("weight")
        if place and codes is not None and codes.ndim == 3:
            is_as_in_the_model = codes.shape == place.shape
            if place.is_transposed == is_as_in_the_model:
                parts = {role: each.mT if each.ndim == 3 else each for role, each in parts.items()}
        try:
            return read_matrix(parts, self._scheme)
        except torch.OutOfMemoryError:
            raise
        except KeyError as error:
            raise LoadError(f"the quantised {name} lacks its {error}") from error
        except (LoadError, RuntimeError, ValueError, IndexError, ZeroDivisionError) as error:
            raise LoadError(f"cannot read the quantised {name}: {one_line(error)}") from error


def _unreadable(name: str) -> LoadError:
    return LoadError(f"transformers rearranges {name} in a way that quantised weights cannot be")


def _places(model: Any) -> dict[str, _Place]:
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    places = {}
    for path, module in model.named_modules():
        # A subclass may do more than multiply.
        if type(module) in (nn.Linear, Conv1D) and f"{path}.weight" not in tied:
            places[f"{path}.weight"] = _Place(module.weight.shape, type(module) is Conv1D)
        elif hasattr(module, "is_transposed") and not getattr(module, "has_post_expert_norm", 0):
            for name in (name for name in _EXPERTS if hasattr(module, name)):
                places[f"{path}.{name}"] = _Place(getattr(module, name).shape, module.is_transposed)
    return places


def _install(model: Any, name: str, matrix: Matrix, dtype: torch.dtype) -> None:
    path, _, parameter = name.rpartition(".")
    module = model.get_submodule(path)
    if parameter == "weight":
        bias = None if module.bias is None else module.bias.data
        model.set_submodule(path, QuantizedLinear(matrix, bias, dtype))
        return
    delattr(module, parameter)
    setattr(module, parameter, QuantizedLinear(matrix, None, dtype))
    vars(module)["forward"] = partial(grouped_forward, module)
