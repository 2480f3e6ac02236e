"""Linear layers on steelkit's product.

A step of decoding is hundreds of small products, each of which flushes the caches that Python runs
from. Judging a call, transposing its weight and going through `sk.matmul` would add a tenth to it.
So the verdict on each signature is kept, as a Program that reads the weight as it is stored.
"""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn

import steelkit as sk
from steelkit._arrays.torch_arrays import TORCH
from steelkit._arrays.view import Operand, View
from steelkit._expr.trace import trace
from steelkit._models import speed
from steelkit._ops import products, program
from steelkit._ops.draft import Draft

_add_bias = sk.op(lambda product, bias: product + bias)
_signature = TORCH.signature
_verdicts: dict[Hashable, program.Program | None] = {}


class AcceleratedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        # Parametrizing or sharding a layer derives a class from it, which `restore` would miss.
        out = apply(self, input, True) if type(self) is AcceleratedLinear else None
        return super().forward(input) if out is None else out


def apply(layer: nn.Module, x: Tensor, is_transposed: bool) -> Tensor | None:
    """The layer's result, or None if its own code should make it."""
    try:
        weight, bias = layer._parameters["weight"], layer._parameters["bias"]
    except KeyError:  # a hook makes them, as pruning does
        return None
    if type(x) is not Tensor or weight is None or not x.is_cpu:
        return None
    if torch.compiler.is_dynamo_compiling():
        return _apply_watched(x, weight, bias, is_transposed)

    key = _signature(x), _signature(weight), None if bias is None else _signature(bias)
    arguments = [x, weight] if bias is None else [x, weight, bias]
    try:
        verdict = _verdicts[key, type(weight), is_transposed]
    except KeyError:
        # A signature is a word where a framework is watching.
        if any(isinstance(part, str) for part in key) or any(map(Tensor.is_neg, arguments)):
            return _apply_watched(x, weight, bias, is_transposed)
        verdict = _judge(arguments, is_transposed)
        program.remember(_verdicts, (key, type(weight), is_transposed), verdict)
    return None if verdict is None else verdict.run(arguments)


def _apply_watched(
    x: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool
) -> Tensor | None:
    if not speed.wins_product(x, weight):
        return None
    matrix = weight.T if is_transposed else weight
    if bias is None:
        return sk.matmul(x, matrix)
    return sk.matmul(x, matrix, epilogue=_add_bias, operands=(bias,))


def _judge(arguments: list[Tensor], is_transposed: bool) -> program.Program | None:
    if not speed.wins_product(*arguments[:2]):
        return None
    call = program.Call("linear", _state, arguments[:2], arguments[2:], (is_transposed,))
    with program.errors_of(call.name):
        return program.build(call, arguments)


def _state(
    draft: Draft, arrays: Sequence[View], biases: Sequence[Operand], is_transposed: bool
) -> None:
    x, weight = arrays
    matrix = weight.permute((1, 0)) if is_transposed else weight
    epilogue = trace(_add_bias, (None, None)) if biases else None
    products.state_product(draft, (x, matrix), biases, epilogue, False, None)
