"""What torch.compile traces in place of the functions that are marked `has_stand_in`.

It traces the public functions and their Ops' `parse` as they are, checks and all.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch.fx.experimental.symbolic_shapes import guard_scalar

from steelkit._frameworks import dispatch, elementwise
from steelkit._frameworks.compiler import call_by_call
from steelkit._frameworks.compiler.function import inlined
from steelkit._frameworks.compiler.function import run_compiled as _run_compiled
from steelkit._frameworks.compiler.stand_in import StandIn
from steelkit._frameworks.compiler.trees import leaves_of
from steelkit._frameworks.dynamo import matmul
from steelkit._frameworks.dynamo.functions import trace_plain
from steelkit._frameworks.outs import axes_interleave, refuse_overlap
from steelkit._frameworks.pytorch import autocast, autograd, seeds
from steelkit._frameworks.pytorch.arrays import TORCH
from steelkit._frameworks.pytorch.compiled import recording
from steelkit._ir import dtypes
from steelkit._ir.expr import symbols
from steelkit._ir.expr.trace import FrozenFunction, Indexed, Parameters, Trace
from steelkit._ops import checks
from steelkit._ops.folds import tracing
from steelkit._ops.keywords import refusal
from steelkit._ops.op import Call, Op, call_of

# Where tracing gives up, the call runs eagerly. The compiler must not then start again inside it.
_SKIP_WITH_CALLEES = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
for _entry in (dispatch.call, _run_compiled, elementwise.interpret, autograd.Recorded.backward):
    set_code_exec_strategy(_entry.__code__, _SKIP_WITH_CALLEES)
matmul.register()


def _eager(function: Callable[..., Any], reason: str) -> Any:
    """Disabling `function` itself would copy its mark, and so lead back to its stand-in."""
    return torch.compiler.disable(lambda *given: function(*given), reason=reason)  # type: ignore[no-untyped-call]


_run_eagerly = _eager(dispatch.run, recording.ONLY_TENSORS)
_run_compiled_eagerly = _eager(_run_compiled, recording.ONLY_TENSORS)
_interpret_eagerly = _eager(elementwise.interpret, "sk.math on NumPy is not compiled")


def _constant(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of constants, run while compiling instead of being traced."""

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def attempt(*arguments: Any) -> tuple[Any, str | None]:
        try:
            return function(*arguments), None
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            return None, str(error)  # raised here, it would pass for a fault of the compiler

    def constant(*arguments: Any) -> Any:
        result, message = attempt(*arguments)
        if message is not None:
            raise ValueError(message)
        return result

    return constant


@_constant
def _parts_of_trace(name: str, role: str, function: Any, structures: Parameters) -> Any:
    """Of a ufunc, or of the FrozenFunction with this id."""
    function = FrozenFunction.by_id[function] if isinstance(function, int) else function
    found = checks.traced(name, role, function, structures)
    return found.steps, found.outputs, found.structure, None


@_constant
def _interpret(function: Callable[..., Any], numbers: tuple[float, ...]) -> symbols.Step:
    """As a Step, since the compiler would make a symbol of a float."""
    return symbols.constant_step(elementwise.interpret(function, numbers))


@_constant
def _refuse_overlap(name: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
    with checks.errors_of(name):
        refuse_overlap(shape, strides, 1)


_constant_step = _constant(symbols.constant_step)
_optional_dtype = _constant(checks.optional_dtype)
parse_dtype = _constant(dtypes.parse_dtype)
trace_monoid = tracing.trace_afresh


def call(op: type[Op], given: Sequence[Any], unknown: Collection[str] = ()) -> Any:
    if unknown:
        raise refusal(op.name, unknown)
    whole, tracer = call_of(op, op.parse(given)), dispatch.thread.tracer
    return run(whole) if tracer is None else tracer.call(whole)


def run(whole: Call) -> Any:
    out = whole.out
    if not recording.can_record(whole):
        return _run_eagerly(whole)
    if out is not None and axes_interleave(out.shape, out.stride(), 1):
        layout = [tuple([guard_scalar(x) for x in each]) for each in (out.shape, out.stride())]
        _refuse_overlap(whole.op.name, *layout)
    return recording.record(autocast.recast(whole))


def run_compiled(compiled: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if dispatch.thread.tracer is not None:
        return inlined(dispatch.thread.tracer, compiled.function, arguments, keywords)
    if any(isinstance(x, np.ndarray) for x in leaves_of((arguments, keywords))):
        return _run_compiled_eagerly(compiled, arguments, keywords)
    return call_by_call.run(TORCH, compiled.function, arguments, keywords)


def seed_for(first: Any, *others: Any) -> Any:
    return seeds.draw_seed(first, *others) if isinstance(first, torch.Tensor) else None


def traced(name: str, role: str, function: Callable[..., Any], structures: Parameters) -> Trace:
    if isinstance(function, FrozenFunction):  # taking its id ties the graph to it
        return Trace(*_parts_of_trace(name, role, id(function), structures))
    if isinstance(function, np.ufunc):
        return Trace(*_parts_of_trace(name, role, function, structures))
    return trace_plain(f"{name}: {role}", function, structures)


def trace(function: Callable[..., Any], structures: Parameters) -> Trace:
    return traced("op", "the function", function, structures)


def op(function: Callable[..., Any]) -> Callable[..., Any]:
    """One that compiled code makes is new at each run, so it has nothing to freeze."""
    return function


def constant_step(number: float) -> symbols.Step:
    return _constant_step(guard_scalar(number))  # type: ignore[no-any-return]


def interpret(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    if not all(isinstance(x, (int, float)) for x in arguments):
        return _interpret_eagerly(function, arguments)
    kind, value = _interpret(function, tuple([guard_scalar(x) for x in arguments]))
    return float.fromhex(value) if kind == "float" else value


def needs_a_kernel(array: Any) -> bool:
    return isinstance(array, (torch.Tensor, StandIn))


def optional_dtype(name: str, dtype: Any) -> dtypes.DType | None:
    return None if dtype is None else _optional_dtype(name, dtype)


def is_array(value: Any) -> bool:
    is_numpy_array = isinstance(value, np.ndarray) and value.ndim > 0
    return is_numpy_array or isinstance(value, (torch.Tensor, StandIn, list, tuple))


def real(name: str, what: str, value: Any) -> float:
    is_numpy_scalar = isinstance(value, np.ndarray) and value.ndim == 0  # as the compiler sees one
    if not is_numpy_scalar and not isinstance(value, (int, float)):
        raise ValueError(f"{name}: {what} must be a real number")
    return float(value)


def number(name: str, what: str, value: Any) -> complex:
    return value if isinstance(value, complex) else real(name, what, value)


def kinds_of(name: str, operands: Sequence[Any]) -> list[Indexed | None]:
    return [None if isinstance(x, (int, float)) else Indexed(_rank(x)) for x in operands]


def _rank(array: Any) -> int:
    if isinstance(array, (list, tuple)):
        return 1 + _rank(array[0]) if array else 1
    return getattr(array, "ndim", 0)
