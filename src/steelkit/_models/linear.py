"""Linear layers on steelkit's product.

A step of decoding is hundreds of small products, each of which flushes the caches that Python runs
from. Judging a call, transposing its weight and going through `sk.matmul` would add a tenth to it.
So a layer is an Op that reads the weight as it is stored, and is judged once for a class of shapes.
"""

import inspect
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import steelkit as sk
from steelkit._frameworks import plain
from steelkit._frameworks.pytorch.autograd import needs_gradient
from steelkit._frameworks.signatures import is_cacheable, of_known_class, signer
from steelkit._ir.expr.trace import trace
from steelkit._ir.library import Device, Library
from steelkit._ir.view import Operand, View
from steelkit._models import observers, speed
from steelkit._ops.op import Call, Op
from steelkit._ops.products.ops import Matmul
from steelkit._runtime import program
from steelkit._runtime.builder import Builder

_LINEAR, _FORWARD = torch._C._nn.linear, inspect.unwrap(nn.Linear.forward)
_add_bias = sk.op(lambda product, bias: product + bias)


class AcceleratedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            # TorchScript compiles only this branch.
            return functional.linear(input, self.weight, self.bias)
        else:  # noqa: RET505
            out = apply(self, input, True) if is_intact(self) else None
            return nn.Linear.forward(self, input) if out is None else out


def is_intact(layer: nn.Module) -> bool:
    """Parametrizing or sharding a layer derives a class from it, which `restore` would miss."""
    is_patched = nn.Linear.forward is not _FORWARD or functional.linear is not _LINEAR
    return type(layer) is AcceleratedLinear and not is_patched


class _Deferred(threading.local):
    layer: Any = None  # its id
    instead: Any = None


_deferred = _Deferred()


def defer_next_call(layer: nn.Module, instead: Callable[[nn.Module, Tensor], Any]) -> None:
    """On this thread. `instead` may give None, and leave it to the layer after all."""
    _deferred.layer, _deferred.instead = id(layer), instead


def is_ours(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    """Whether we win the product of this weight with as many rows as `x` has."""
    tensors = [y for y in (x, weight, bias) if y is not None]
    if weight is None or not _has_our_kinds(tensors):
        return False
    return speed.wins_product(x, weight, math.prod(x.shape[:-1]), weight.numel())


def apply(layer: nn.Module, x: Tensor, is_transposed: bool) -> Tensor | None:
    """The layer's result, or None if its own code should make it."""
    # A mode would see even the questions that we ask of a tensor, so it is looked for first.
    is_patched = functional.linear is not _LINEAR
    if type(x) is not Tensor or observers.is_observed(layer, is_patched):
        return None
    is_compiling = torch.compiler.is_dynamo_compiling()
    if not is_compiling and is_transposed and _deferred.layer == id(layer):
        _deferred.layer = None
        if (out := _deferred.instead(layer, x)) is not None:
            return out  # type: ignore[no-any-return]
    if not x.is_cpu:
        return None
    try:
        weight, bias = layer._parameters["weight"], layer._parameters["bias"]
    except KeyError:  # a hook makes them, as pruning does
        return None
    if weight is None:
        return None
    if is_compiling:
        return _apply_watched(x, weight, bias, is_transposed)

    arguments = [x, weight] if bias is None else [x, weight, bias]
    purpose: Any = type(weight), type(bias)  # which `_has_our_kinds` depends on
    signature = signer()(_Product, (is_transposed,), purpose, (), arguments)
    if kept := of_known_class(program._programs, signature):
        return kept.run(arguments)  # type: ignore[no-any-return]
    if not _has_our_kinds(arguments):
        return None
    if not is_cacheable(signature) or any(map(needs_gradient, arguments)):
        return _apply_watched(x, weight, bias, is_transposed)

    def judge(call: Call, library: Library, device: Device) -> Any:
        is_ours = _has_our_sizes(x, weight, call.inputs, is_transposed)
        return plain.build(call, library, device) if is_ours else _OwnCode()

    call = Call(_Product(is_transposed), arguments[:2], arguments[2:])
    arguments, kept = plain.kept_for(call, judge, purpose)
    return kept.run(arguments)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _Product(Op):
    """Its arrays are x and the weight, and its operand is any bias."""

    is_transposed: bool

    name = "linear"

    def lower(self, builder: Builder, arrays: Sequence[View], operands: Sequence[Operand]) -> None:
        x, weight = arrays
        op = Matmul(trace(_add_bias, (None, None)) if operands else None)
        op.lower(builder, (x, weight.transpose() if self.is_transposed else weight), operands)


class _OwnCode:
    """Cached in place of a Program, where the layer's own code is faster."""

    def run(self, arguments: list[Any]) -> None:
        return None


def _has_our_kinds(tensors: Sequence[Tensor]) -> bool:
    """A call that is not a well-formed product gets PyTorch's own result or error."""
    x, weight = tensors[:2]
    is_plain = all(observers.is_plain(each) for each in tensors)
    return is_plain and weight.ndim == 2 and x.ndim > 0 and speed.can_win_product(*tensors)


def _has_our_sizes(x: Tensor, weight: Tensor, sized: Sequence[Any], is_transposed: bool) -> bool:
    """`sized` has the tensors themselves, or their Views."""
    (*rows, width), matrix, *biases = (each.shape for each in sized)
    outputs, inputs = matrix if is_transposed else matrix[::-1]
    if width != inputs or any(bias != (outputs,) for bias in biases):
        return False
    return speed.wins_product(x, weight, math.prod(rows), outputs * inputs)


def _apply_watched(
    x: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool
) -> Tensor | None:
    tensors = (x, weight) if bias is None else (x, weight, bias)
    if not (_has_our_kinds(tensors) and _has_our_sizes(x, weight, tensors, is_transposed)):
        return None
    if torch.compiler.is_dynamo_compiling():
        return _product(x, weight, bias, is_transposed)
    dtype = speed.working_dtype(weight)
    return _Linear.apply(x.to(dtype), weight.to(dtype), bias, is_transposed)  # type: ignore[no-untyped-call, no-any-return]


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Tensor:
    matrix = weight.T if is_transposed else weight
    if bias is None:
        return sk.matmul(x, matrix)
    return sk.matmul(x, matrix, epilogue=_add_bias, operands=(bias,))


class _Linear(torch.autograd.Function):
    """Only the backward pass shows whether it is batched or observed, and so must be PyTorch's."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool
    ) -> Tensor:
        needs_dx, needs_dweight, _, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_dweight else None, weight if needs_dx else None)
        ctx.is_transposed = is_transposed
        return _product(x, weight, bias, is_transposed)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        matmul: Any = sk.matmul if observers.is_plain_backward(dout) else torch.matmul
        rows = dout.reshape(-1, dout.shape[-1])
        dx = dweight = None
        if weight is not None:
            dx = matmul(dout, weight if ctx.is_transposed else weight.T)
        if x is not None:
            x = x.reshape(-1, x.shape[-1])
            dweight = matmul(rows.t(), x) if ctx.is_transposed else matmul(x.t(), rows)
        return dx, dweight, rows.sum(0) if ctx.needs_input_grad[2] else None, None
