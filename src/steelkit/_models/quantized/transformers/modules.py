"""The modules of transformers that can be quantized."""

import inspect

from torch import Tensor, nn
from transformers.integrations import moe
from transformers.pytorch_utils import Conv1D

from steelkit._models.classes import stock_class
from steelkit._models.quantized import conversion
from steelkit._models.quantized.experts import QuantizedDenseExperts, QuantizedExperts
from steelkit._models.quantized.layers import QuantizedLayer, linear

_LLAMA4 = "transformers", "Llama4TextExperts"


class QuantizedConv1D(QuantizedLayer, Conv1D):  # type: ignore[misc]
    stock, is_transposed = Conv1D, True

    def forward(self, x: Tensor) -> Tensor:
        return linear(self, x)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(nf={self.nf}, nx={self.nx}, {self.extra_repr()})"


def kind_of(module: nn.Module) -> conversion.Kind | None:
    if isinstance(module, Conv1D):
        return QuantizedConv1D
    stock = stock_class(module)
    if "forward" not in vars(module) and not vars(module).get("_is_expert_parallel"):
        # The decorator promises that any implementation of experts may replace the class's own.
        if getattr(inspect.getattr_static(stock, "forward"), "__globals__", None) is vars(moe):
            return QuantizedExperts
        if (stock.__module__.partition(".")[0], stock.__name__) == _LLAMA4:
            return QuantizedDenseExperts
    return conversion.kind_of(module)
