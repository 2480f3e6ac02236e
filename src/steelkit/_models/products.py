"""A linear layer's product apart from the layer, so that what follows it can join it."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

import steelkit as sk
from steelkit._models import linear, speed
from steelkit._models.quantized.layers import QuantizedLinear
from steelkit._models.quantized.packed import Format


class Activation(NamedTuple):
    ours: Callable[[Any], Any]
    stock: Callable[[Tensor], Tensor]


@functools.cache
def epilogue(has_bias: bool, activation: Activation | None, has_factor: bool) -> Any:
    """`activation(product + bias) * factor`."""

    def finish(x: Any, *operands: Any) -> Any:
        x = x + operands[0] if has_bias else x
        x = activation.ours(x) if activation else x
        return x * operands[-1] if has_factor else x

    return sk.op(finish) if has_bias or activation or has_factor else None


def _options(bias: Any, activation: Activation | None, factor: Any) -> dict[str, Any]:
    function = epilogue(bias is not None, activation, factor is not None)
    return {"epilogue": function, "operands": [x for x in (bias, factor) if x is not None]}


class Dense(NamedTuple):
    names: tuple[str, ...] = ("weight", "bias")  # of the parameters that its methods take

    def multiply(
        self, x: Any, tensors: list[Any], activation: Activation | None = None, factor: Any = None
    ) -> Any:
        weight, bias = tensors
        return sk.matmul(x, weight.T, **_options(bias, activation, factor))

    def wins(self, x: Tensor, tensors: list[Any]) -> bool:
        if not x.is_cpu:  # where a product gains only as part of a program
            is_step = speed.is_step(math.prod(x.shape[:-1]))
            return is_step and speed.can_win(x, *tensors) and tensors[0].dtype == x.dtype
        return linear.is_ours(x, *tensors)


class Quantized(NamedTuple):
    format: Format
    precision: Any
    names: tuple[str, ...] = ("words", "scales", "biases", "bias")

    def multiply(
        self, x: Any, tensors: list[Any], activation: Activation | None = None, factor: Any = None
    ) -> Any:
        (words, scales, biases, bias), (group_size, bits, mode) = tensors, self.format
        options = _options(bias, activation, factor) | {"precision": self.precision}
        return sk.quantized_matmul(
            x, words, scales, biases, True, group_size, bits, mode, **options
        )

    def wins(self, x: Tensor, tensors: list[Any]) -> bool:
        return speed.can_win(x)


Form: TypeAlias = Dense | Quantized
_DENSE = Dense()


def form_of(layer: nn.Module) -> Form | None:
    """None for a layer that may compute anything."""
    if type(layer) is QuantizedLinear and layer._parameters.keys() >= {"words", "bias"}:
        return Quantized(layer.format, layer.precision)
    return (
        _DENSE if linear.is_intact(layer) and layer._parameters.keys() == {*_DENSE.names} else None
    )
