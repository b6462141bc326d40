"""Our quantiser for transformers, which sees each weight as soon as it is read and converted.

It leaves an empty tensor in the weight's place, so the dense model is never in memory at once.
"""

from typing import Any

from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from backends.pytorch.quantized.matrix import Matrix

_NAME = "hearthgate"


@register_quantization_config(_NAME)
class Wanted(QuantizationConfigMixin):
    def __init__(self, transposed: dict[str, bool], rounding: str | None) -> None:
        """`transposed` has the weights to take. Without `rounding`, they arrive empty."""
        self.quant_method: Any = _NAME
        self.transposed, self.rounding = transposed, rounding


@register_quantizer(_NAME)
class Quantizer(HfQuantizer):
    quantization_config: Wanted
    is_trainable = False

    def __init__(self, wanted: Wanted, **options: Any) -> None:
        super().__init__(wanted, **options)
        self.matrices: dict[str, Matrix] = {}
        # transformers would turn it into a line of a report, and go on.
        self.failure: Exception | None = None

    def is_serializable(self) -> bool:
        return False

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.quantization_config.transposed

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """transformers reserves this much of the GPU in one block, which could never be freed."""
        return 0

    def get_quantize_ops(self) -> ConversionOps:
        return _Take(self)


class _Take(ConversionOps):
    def __init__(self, quantizer: Quantizer) -> None:
        self._quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
        return {name: self._take(name, each) for name, each in input_dict.items()}

    def _take(self, name: str, tensors: Tensor | list[Tensor]) -> Tensor:
        weight = tensors[0] if isinstance(tensors, list) else tensors
        quantizer, wanted = self._quantizer, self._quantizer.quantization_config
        if name not in wanted.transposed:
            return weight
        if wanted.rounding and not quantizer.failure:
            try:
                from backends.pytorch.quantized.rounding import round_matrix

                upright = weight.mT if wanted.transposed[name] else weight
                quantizer.matrices[name] = round_matrix(upright, wanted.rounding)
            except Exception as error:
                quantizer.failure = error
        return weight.new_empty([0] * weight.ndim)
