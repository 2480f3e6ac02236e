"""Calls that PyTorch records in a graph. torch.compile traces this file; torch.export runs it."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from steelkit._frameworks.pytorch import autograd
from steelkit._frameworks.pytorch.compiled import descriptions
from steelkit._frameworks.pytorch.compiled.descriptions import Hole
from steelkit._ops.op import Call, Omitted

ONLY_TENSORS = (
    "steelkit compiles only calls on tensors (not DTensors), with lists and numbers beside them, "
    "and outside torch.func"
)
_INTEGERS = (int, torch.SymInt)
_NUMBERS = (*_INTEGERS, float, torch.SymFloat)


def can_record(call: Call) -> bool:
    """Whether the Call is on plain tensors and perhaps on lists and numbers."""
    inputs = _inputs(call)
    return (
        any(isinstance(x, Tensor) for x in inputs)
        and all(_can_pass(x) for x in inputs)
        and (call.out is None or _is_plain_tensor(call.out))
        and not isinstance(_functorch.peek_interpreter_stack(), _functorch.CInterpreter)
    )


def record_or_refuse(call: Call) -> Any:
    """For torch.export and make_fx, which cannot leave a call out of their graph."""
    if not can_record(call):
        raise ValueError(f"{call.op.name}: {ONLY_TENSORS}")
    return record(call)


def record(call: Call) -> Any:
    given = _Arguments(call)
    arrays = [given.array(x) for x in call.arrays]
    operands = [
        given.number(x) if isinstance(x, _NUMBERS) else given.array(x) for x in call.operands
    ]
    op, options = call.op, {}
    for name, value in op.options().items():
        options[name] = given.number(value) if name in op.dynamic_options else _fixed(value)
    text = _to_text(descriptions.outline(Call(type(op)(**options), arrays, operands)))

    results = torch.ops.steelkit.call.default(text, given.tensors, given.integers, given.floats)
    if call.out is not None:
        return _assign(call, results[0])
    return tuple(results) if op.returns_tuple() or len(results) > 1 else results[0]


class _Arguments:
    """What the registered op takes beside the text. Each leaves a Hole there."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.device = next(x for x in _inputs(call) if isinstance(x, Tensor)).device
        self.tensors: list[Tensor] = []
        self.integers: list[Any] = []
        self.floats: list[Tensor] = []

    def array(self, value: Any) -> Any:
        if isinstance(value, Omitted):
            return value
        if isinstance(value, complex):
            # As `Op.complex_number_dtype`. The compiler cannot guard a DType that it has parsed.
            is_wide = any(_is_wide(x) for x in _inputs(self._call)[: self._call.op.promoted])
            dtype = torch.complex128 if is_wide else torch.complex64
            value = torch.tensor(value, dtype=dtype, device=self.device)
        elif not isinstance(value, Tensor):
            as_in_numpy = torch.float64 if _has_float(value) else None
            value = torch.tensor(value, dtype=as_in_numpy, device=self.device)
        self.tensors.append(value)
        return Hole.ARRAY

    def number(self, value: Any) -> Any:
        if not isinstance(value, _NUMBERS) or isinstance(value, bool) or has_static_value(value):
            return _fixed(value)
        if isinstance(value, _INTEGERS):
            self.integers.append(value)
            return Hole.INTEGER
        # A float stays variable only in arithmetic on tensors: elsewhere each value is a compile.
        one: Any = torch.ones((), dtype=torch.float64, device="cpu")
        self.floats.append(one * value)
        return Hole.FLOAT


def _inputs(call: Call) -> list[Any]:
    return [*call.arrays, *call.operands]  # PyTorch 2.10 cannot trace a NamedTuple's property


def _is_wide(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.dtype in (torch.float64, torch.complex128)
    return isinstance(value, (list, tuple)) and _has_float(value)


def _fixed(value: Any) -> Any:
    """With symbols replaced by their values, to which that ties the graph."""
    if type(value) is tuple:
        return tuple([_fixed(part) for part in value])
    return guard_scalar(value) if isinstance(value, _NUMBERS) else value


def _can_pass(value: Any) -> bool:
    return _is_plain_tensor(value) or isinstance(value, (Omitted, complex)) or _is_numbers(value)


def _is_plain_tensor(value: Any) -> bool:
    """And no wrapper of other tensors, as a DTensor is."""
    return isinstance(value, Tensor) and not hasattr(type(value), "__tensor_flatten__")


def _is_numbers(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(_is_numbers(part) for part in value)
    return isinstance(value, _NUMBERS)


def _has_float(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return not value or any(_has_float(part) for part in value)
    return not isinstance(value, _INTEGERS)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _to_text(outlined: Any) -> str:
    return descriptions.to_text(outlined)


def _assign(call: Call, result: Tensor) -> Any:
    out = call.out
    if any(autograd.needs_gradient(x) for x in [*_inputs(call), out]):
        raise ValueError(f"{call.op.name}: out= cannot be used where a tensor needs a gradient")
    if out.shape != result.shape or out.dtype != result.dtype or out.device != result.device:
        raise ValueError(f"{call.op.name}: out must have the result's shape, dtype and device")
    return out.copy_(result)
