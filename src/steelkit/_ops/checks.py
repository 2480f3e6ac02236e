"""Checks that several families share. `errors_of` adds the function's name to errors."""

import contextlib
import numbers
import operator
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from steelkit._ir.dtypes import DType, deciding, parse_dtype
from steelkit._ir.expr.trace import Parameters, Trace, trace
from steelkit._ir.view import AnyOperand, Operand, Shape, View, only_views
from steelkit._runtime.builder import Builder, refuse_complex

MAX_WIDTH = 64  # of operands, xs, a carry and a function's results: each is a kernel's argument

_LIBRARIES = ("steelkit", "numpy", "torch", "jax", "cupy", "mlx")


class errors_of:
    """Puts a function's name in front of the errors that refuse its arguments."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: Any, _: Any) -> None:
        if kind is TypeError or kind is ValueError:
            error.args = (f"{self._name}: {error}",)


def allows(name: str, precision: Any, lower: str) -> bool:
    """Whether `precision` is the call's one lower precision."""
    if not isinstance(precision, str) or precision not in ("full", lower):
        raise ValueError(f'{name}: precision must be "full" or "{lower}", got {precision!r}')
    return precision == lower


def integer(name: str, what: str, value: Any) -> int:
    if type(value) is int:
        return value
    if not isinstance(value, bool) and not getattr(value, "ndim", 0):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise ValueError(f"{name}: {what} must be an integer, got {value!r}")


def is_number(value: Any) -> bool:
    """Whether `value` is a real scalar. NumPy's bool and bfloat16 do not say so themselves."""
    if isinstance(value, numbers.Real):
        return True
    is_known = isinstance(value, np.generic) and value.dtype.name in DType.__members__
    return is_known and not is_complex(value)


def is_array(value: Any) -> bool:
    """Where an integer may be given too. An array of no axes may be on a GPU, so is not read."""
    if value is None or type(value) is int or isinstance(value, np.generic):
        return False
    return hasattr(value, "shape") or hasattr(value, "__dlpack__") or isinstance(value, Sequence)


def is_complex(value: Any) -> bool:
    return isinstance(value, (complex, np.complexfloating))


def number(name: str, what: str, value: Any) -> complex:
    """As a float, unless it is complex."""
    if type(value) is float or is_number(value):
        return float(value)
    if not is_complex(value):
        raise ValueError(f"{name}: {what} must be a real or complex number, got {value!r}")
    return complex(value)


def real(name: str, what: str, value: Any) -> float:
    if type(value) is not float and not is_number(value):
        raise ValueError(f"{name}: {what} must be a real number, got {value!r}")
    return float(value)


def optional_dtype(name: str, dtype: Any) -> DType | None:
    if dtype is None:
        return None
    with errors_of(name):
        return parse_dtype(dtype)


def result_dtypes(name: str, dtype: Any, count: int) -> tuple[DType | None, ...]:
    """From one dtype for all of a function's results, or a tuple with one for each."""
    if dtype is None:
        return (None,) * count
    dtypes = dtype if isinstance(dtype, tuple) else (dtype,) * count
    if len(dtypes) != count:
        raise ValueError(f"{name}: dtype names {len(dtypes)} types for {count} results")
    return tuple([optional_dtype(name, each) for each in dtypes])


def one_result_for_out(name: str, function: Trace, out: Any) -> None:
    if out is not None and function.structure is not None:
        raise ValueError(f"{name}: out= takes one result, but the function returns a tuple")


def operand_tuple(name: str, operands: Any) -> Sequence[Any]:
    if not isinstance(operands, (tuple, list)):
        raise ValueError(
            f"{name}: operands must be a tuple, got {type(operands).__name__}; "
            "write operands=(x,) for one"
        )
    if len(operands) > MAX_WIDTH:
        raise too_wide(f"{name}: operands has", len(operands))
    return operands


def too_wide(what: str, width: int) -> ValueError:
    return ValueError(f"{what} {width:,} values, but a tuple may have at most {MAX_WIDTH}")


def traced(name: str, role: str, function: Callable[..., Any], structures: Parameters) -> Trace:
    """The trace of a user's function, which is called its `role` in errors."""
    try:
        found = trace(function, structures)
    except RecursionError as error:
        raise ValueError(
            f"{name}: {role} recurses deeper than Python allows; write a loop of fixed length"
            f"{line_of_user(error)}"
        ) from None
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        if type(error) in (AttributeError, IndexError, TypeError, ValueError):
            error.args = (f"{name}: in {role}: {error}{line_of_user(error)}",)
        raise
    if len(found.outputs) > MAX_WIDTH:
        raise too_wide(f"{name}: {role} returns", len(found.outputs))
    return found


def line_of_user(error: Exception) -> str:
    """The last line before the error that is no part of steelkit or of an array library."""
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    ]
    return "".join(f"\n{x.rstrip()}" for x in traceback.StackSummary.extract(frames[-1:]).format())


def axis_index(builder: Builder, axis: int, shape: Shape) -> int:
    if not -len(shape) <= axis < len(shape):
        raise np.exceptions.AxisError(axis, len(shape), f"{builder.name} of shape {shape}")
    return axis % len(shape)


def broadcast_shape(what: str, shapes: Sequence[Shape]) -> Shape:
    """Like numpy.broadcast_shapes, which stops at 32 axes."""
    rank = max(map(len, shapes), default=0)
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    columns = [[x for x in column if x != 1] or [1] for column in zip(*padded, strict=True)]
    if any(size != column[0] for column in columns for size in column):
        raise ValueError(
            f"{what} {' and '.join(map(str, shapes))} do not broadcast; counting from the last "
            "axis, their sizes must be equal or 1"
        )
    return tuple(column[0] for column in columns)


def broadcast_together(what: str, operands: Sequence[Operand]) -> tuple[Shape, list[Operand]]:
    shape = broadcast_shape(what, [view.shape for view in only_views(operands)])
    return shape, [operand.broadcast_to(shape) for operand in operands]


def broadcast(what: str, operand: AnyOperand, shape: Shape, meaning: str) -> AnyOperand:
    if isinstance(operand, View) and not operand.broadcasts_to(shape):
        raise ValueError(
            f"{what} has shape {operand.shape}, which does not broadcast to {shape}, {meaning}"
        )
    return operand.broadcast_to(shape)  # type: ignore[return-value]


def float_result(builder: Builder, views: Sequence[View]) -> DType:
    """The dtype of a real product or of attention: that of the sum of their matrices."""
    refuse_complex(views)
    return inexact_result(builder, views)


def inexact_result(builder: Builder, views: Sequence[View]) -> DType:
    """Like `float_result`, but it may be complex."""
    dtypes = deciding([view.dtype for view in views])
    floats = [dtype for dtype in dtypes if dtype.is_inexact]
    if not floats:
        raise ValueError(
            f"got dtypes {', '.join(map(str, dtypes))}, but needs floats; convert at least one "
            "array to float16, bfloat16, float32 or float64"
        )
    result = floats[0]
    for dtype in dtypes:
        # NumPy has no sum of float16 and bfloat16.
        is_mixed = result.is_storage_only and dtype.is_storage_only and dtype is not result
        result = result.widened if is_mixed else builder.library.promote(result, dtype)
    return result
