"""Quantized linear layers and embeddings.

Each has the frozen parameters `words` (int32), `scales` and `biases` (None unless affine), for a
matrix of (outputs, inputs), and the attributes `group_size`, `bits`, `mode` and `precision`.
All are `sk.quantized_matmul`'s arguments. `bias` stays as it was. Tied layers share parameters.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from steelkit._frameworks.signatures import signer
from steelkit._ir.expr.trace import trace
from steelkit._models.classes import stock_class
from steelkit._models.quantized.packed import Format, Packed, add_bias
from steelkit._models.quantized.weight import QuantizedWeight, weight_of
from steelkit._ops.op import OMITTED
from steelkit._ops.quantized.ops import QuantizedMatmul
from steelkit._runtime import program

_ADD_BIAS = trace(add_bias, (None, None))
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling


def frozen(packed: Packed) -> Packed:
    """With parameters as its arrays, which unlike buffers stay shared when a model is moved."""
    return Packed(*[nn.Parameter(x, False) if type(x) is Tensor else x for x in packed])  # type: ignore[arg-type]


class Matrices(nn.Module):
    """The arrays and options of one quantized matrix, or of a stack."""

    words: Tensor
    scales: Tensor
    biases: Tensor | None
    global_scale: Tensor | None
    precision: str

    @property
    def format(self) -> Format:
        return Format(self.group_size, self.bits, self.mode)

    @property
    def packed(self) -> Packed:
        scales, biases = self.scales, self.biases
        dtype = self._weight_dtype if biases is None else scales.dtype
        return Packed(self.words, scales, biases, self.format, dtype, self.global_scale)

    def hold(self, packed: Packed) -> None:
        packed = frozen(packed)
        for name in ("words", "scales", "biases", "global_scale"):
            self.register_parameter(name, getattr(packed, name))
        self.group_size, self.bits, self.mode = packed.format
        self._weight_dtype = packed.dtype

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast would not show in the uint8 scales of small floats."""
        self._weight_dtype = fn(self.words.new_empty(0, dtype=self._weight_dtype)).dtype
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call, no-any-return]

    def extra_repr(self) -> str:
        ours = f"bits={self.bits}, group_size={self.group_size}, mode={self.mode}"
        return ", ".join(filter(None, (super().extra_repr(), ours)))


class QuantizedModule(nn.Module):
    """A module of a stock class, whose float matrices have been replaced."""

    stock: ClassVar[type[nn.Module]]

    @classmethod
    def matrices(cls, module: Any) -> dict[str, Tensor]:
        """A float module's weights as (..., outputs, inputs), by the child that will hold each."""
        raise NotImplementedError

    @classmethod
    def weight_names(cls, module: Any) -> list[str]:
        raise NotImplementedError

    @classmethod
    def convert(cls, module: Any, packed: dict[str, Packed], precision: str) -> None:
        """Quantize a float module in place, given its `matrices` packed."""
        raise NotImplementedError

    def dequantize(self) -> Any:
        """Become a float module again."""
        raise NotImplementedError

    @classmethod
    def bases_for(cls, stock: type[nn.Module]) -> tuple[type, ...]:
        return cls, stock

    @classmethod
    def adopt(cls, module: nn.Module) -> None:
        module.__class__ = _subclass(cls, stock_class(module))  # type: ignore[arg-type]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A class that is made at run time has no name to be found by."""
        kind = vars(type(self)).get("_kind", type(self))
        return _blank, (kind, self.stock), self.__getstate__()  # type: ignore[no-untyped-call]


@functools.cache
def _subclass(kind: Any, stock: Any) -> Any:
    if vars(kind).get("stock") is stock:
        return kind
    members = {"stock": stock, "_kind": kind, "__module__": __name__}
    return type(f"Quantized{stock.__name__}", kind.bases_for(stock), members)


def _blank(kind: Any, stock: Any) -> Any:
    return object.__new__(_subclass(kind, stock))


class QuantizedLayer(Matrices, QuantizedModule):
    """A module with one matrix, which was its `weight`."""

    is_transposed: ClassVar[bool] = False  # whether that is (inputs, outputs)

    @classmethod
    def matrices(cls, module: Any) -> dict[str, Tensor]:
        return {"": module.weight.T if cls.is_transposed else module.weight}

    @classmethod
    def weight_names(cls, module: Any) -> list[str]:
        return ["weight"]

    @classmethod
    def convert(cls, module: Any, packed: dict[str, Packed], precision: str) -> None:
        del module.weight
        cls.adopt(module)
        module.hold(packed[""])
        module.precision = precision

    @classmethod
    def bases_for(cls, stock: type[nn.Module]) -> tuple[type, ...]:
        """A subclass keeps its own `forward`, from which `super()` leads to ours."""
        return stock, cls

    @property
    def weight(self) -> Tensor:
        weight = weight_of(self.packed)
        return weight.t() if self.is_transposed else weight

    def __setattr__(self, name: str, value: Any) -> None:
        """Given another layer's quantized weight, it is tied to it. Any other makes it float."""
        if name != "weight":
            super().__setattr__(name, value)
        elif isinstance(value, QuantizedWeight) and value.is_whole(self.is_transposed):
            self.hold(value.packed)
        elif isinstance(value, QuantizedWeight):
            self._become_float(nn.Parameter(value.dequantize(), False))
        elif isinstance(value, nn.Parameter):
            self._become_float(value)
        else:
            raise TypeError(f"a layer's weight must be an nn.Parameter, got {type(value).__name__}")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """A checkpoint has the words as its `weight`, and Trainer resumes from one this way."""
        if getattr(state.get(f"{prefix}weight"), "dtype", None) == torch.uint32:
            state[f"{prefix}words"] = state.pop(f"{prefix}weight").view(torch.int32)
        super()._load_from_state_dict(state, prefix, *others)

    def dequantize(self) -> Self:
        with torch.no_grad():
            self._become_float(nn.Parameter(self.weight.contiguous().clone(), False))
        return self

    def _become_float(self, weight: nn.Parameter) -> None:
        for name in ("words", "scales", "biases", "global_scale"):
            delattr(self, name)
        del self.group_size, self.bits, self.mode, self.precision, self._weight_dtype
        self.__class__ = self.stock  # type: ignore[assignment]
        self._parameters = {"weight": weight, **self._parameters}


def linear(layer: Any, input: Tensor) -> Tensor:
    """A step of decoding has hundreds of these, so a known Program is run without being parsed."""
    held = layer._parameters
    if not _is_dynamo_compiling() and "words" in held and "bias" in held:
        biases, bias = held["biases"], held["bias"]
        arguments = [input, held["words"], held["scales"], OMITTED if biases is None else biases]
        epilogue = None
        if bias is not None:
            arguments.append(bias)
            epilogue = _ADD_BIAS
        is_rounded = layer.precision == "int8"
        options = layer.group_size, layer.bits, True, epilogue, layer.mode, is_rounded
        family, sizes = signer()(QuantizedMatmul, options, True, (), arguments)
        instance = program._programs.get(family)
        if kept := instance and instance(sizes):
            return kept.run(arguments)  # type: ignore[no-any-return]
    return layer.packed.product(input, layer.bias, layer.precision)  # type: ignore[no-any-return]


class QuantizedLinear(QuantizedLayer, nn.Linear):  # type: ignore[override]
    stock = nn.Linear
    forward = linear


class QuantizedEmbedding(QuantizedLayer, nn.Embedding):  # type: ignore[override]
    stock = nn.Embedding

    def forward(self, input: Tensor) -> Tensor:
        return self.packed.rows(input)
