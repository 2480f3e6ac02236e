"""Linear layers on steelkit's product.

A step of decoding is hundreds of small products, each of which flushes the caches that Python runs
from. Judging a call, transposing its weight and going through `sk.matmul` would add a tenth to it.
So the verdict on each signature is kept, as a Program that reads the weight as it is stored.
"""

import inspect
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import steelkit as sk
from steelkit._frameworks.pytorch.arrays import TORCH
from steelkit._ir.expr.trace import trace
from steelkit._ir.view import Operand, View
from steelkit._models import observers, speed
from steelkit._ops.products import ops as products
from steelkit._runtime import program
from steelkit._runtime.builder import Builder

_LINEAR, _FORWARD = torch._C._nn.linear, inspect.unwrap(nn.Linear.forward)
_add_bias = sk.op(lambda product, bias: product + bias)
_signature = TORCH.signature
_verdicts: dict[Hashable, program.Program | None] = {}


class AcceleratedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            # TorchScript compiles only this branch.
            return functional.linear(input, self.weight, self.bias)
        else:  # noqa: RET505
            # Parametrizing or sharding a layer derives a class from it, which `restore` would miss.
            is_intact = type(self) is AcceleratedLinear and nn.Linear.forward is _FORWARD
            out = apply(self, input, True) if is_intact else None
            return nn.Linear.forward(self, input) if out is None else out


def apply(layer: nn.Module, x: Tensor, is_transposed: bool) -> Tensor | None:
    """The layer's result, or None if its own code should make it."""
    # A mode would see even the questions that we ask of a tensor, so it is looked for first.
    is_patched = functional.linear is not _LINEAR
    if type(x) is not Tensor or observers.is_observed(layer, is_patched) or not x.is_cpu:
        return None
    try:
        weight, bias = layer._parameters["weight"], layer._parameters["bias"]
    except KeyError:  # a hook makes them, as pruning does
        return None
    if weight is None:
        return None
    if torch.compiler.is_dynamo_compiling():
        return _apply_watched(x, weight, bias, is_transposed)

    signatures = _signature(x), _signature(weight), None if bias is None else _signature(bias)
    key: Any = signatures, type(weight), type(bias), is_transposed
    arguments = [x, weight] if bias is None else [x, weight, bias]
    try:
        verdict = _verdicts[key]
    except KeyError:
        # Under autograd or autocast, a signature is a string, so the lookup misses.
        if any(isinstance(part, str) for part in signatures) or any(map(Tensor.is_neg, arguments)):
            return _apply_watched(x, weight, bias, is_transposed)
        verdict = None
        if _is_ours(x, weight, bias, is_transposed):
            verdict = _build(arguments, is_transposed)
        program.remember(_verdicts, key, verdict)
    return None if verdict is None else verdict.run(arguments)


def _is_ours(x: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> bool:
    """A call that is not a well-formed product gets PyTorch's own result or error."""
    if not (observers.is_plain(x) and observers.is_plain(weight) and weight.ndim == 2):
        return False
    outputs, inputs = weight.shape if is_transposed else weight.shape[::-1]
    if bias is not None:
        if not (observers.is_plain(bias) and bias.is_cpu and bias.shape == (outputs,)):
            return False
        if speed.working_dtype(bias) != speed.working_dtype(weight):
            return False
    return x.ndim > 0 and x.shape[-1] == inputs and speed.wins_product(x, weight)


def _apply_watched(
    x: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool
) -> Tensor | None:
    if not _is_ours(x, weight, bias, is_transposed):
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


def _build(arguments: list[Tensor], is_transposed: bool) -> program.Program:
    call = program.Call("linear", _state, arguments[:2], arguments[2:], (is_transposed,))
    with program.errors_of(call.name):
        return program.build(call, arguments)


def _state(
    builder: Builder, arrays: Sequence[View], biases: Sequence[Operand], is_transposed: bool
) -> None:
    x, weight = arrays
    matrix = weight.permute((1, 0)) if is_transposed else weight
    epilogue = trace(_add_bias, (None, None)) if biases else None
    products.state_product(builder, (x, matrix), biases, epilogue, False, None)
