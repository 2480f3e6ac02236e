"""Letting a function of Symbols work on arrays too, with the same meaning."""

import functools
import inspect
from collections.abc import Callable
from itertools import compress
from typing import Any, TypeVar, cast

import numpy as np

from steelkit._frameworks.arguments import as_array, describe, library_name
from steelkit._frameworks.dispatch import call, thread
from steelkit._frameworks.numpy import NUMPY
from steelkit._ir.dtypes import DType
from steelkit._ir.expr.evaluate import evaluate
from steelkit._ir.expr.symbols import Symbol, as_symbols
from steelkit._ir.expr.trace import trace
from steelkit._ir.expr.typing import Type, result_types, specialise, type_of
from steelkit._ir.library import CPU
from steelkit._ops.rows.ops import Map, Rowwise

Function = TypeVar("Function", bound=Callable[..., Any])

_CONSTANTS = (bool, int, float, complex, type(None))


def elementwise(function: Function, rounds: bool = True) -> Function:
    """Without a Symbol among its arguments, `function` is a map.

    On NumPy's arrays it is interpreted, which needs no compile and is independent of the kernels.
    `rounds` is whether a float32 goes back to the half that it was made from.
    """

    @functools.wraps(function)
    def dispatch(*arguments: Any, **keywords: Any) -> Any:
        if keywords:
            arguments = inspect.signature(function).bind(*arguments, **keywords).args
        if any(isinstance(argument, Symbol) for argument in arguments):
            return function(*as_symbols(arguments))
        if any(type(x) not in _CONSTANTS and needs_a_kernel(x) for x in arguments):
            return _mapped(function, arguments, rounds)
        return interpret(function, arguments)

    return cast(Function, dispatch)


def needs_a_kernel(array: Any) -> bool:
    if thread.tracer is not None:  # even a captured array is to be read at each call
        return hasattr(array, "shape") and not isinstance(array, np.generic)
    return library_name(type(array)) not in (None, NUMPY.name)


def _mapped(function: Callable[..., Any], arguments: tuple[Any, ...], rounds: bool) -> Any:
    """Numbers are constants, as in a traced function, so that the result has the same type."""
    arrays = [x for x in arguments if type(x) not in _CONSTANTS]

    def on_symbols(*symbols: Symbol) -> Any:
        remaining = [*symbols]
        values = [x if type(x) in _CONSTANTS else remaining.pop(0) for x in arguments]
        return function(*as_symbols(values))

    return call(Map, (on_symbols, arrays, None, None, rounds and _keeps_halves(arrays)))


def _keeps_halves(arrays: list[Any]) -> bool:
    """NumPy's stay float32, as the interpreter gives them."""
    if thread.tracer is None:
        return any(needs_a_kernel(x) for x in arrays)
    return thread.tracer.library is not NUMPY


def along_rows(function: Function) -> Function:
    """Without a Symbol, `function` reduces an array's last axis, which it keeps."""

    @functools.wraps(function)
    def dispatch(x: Any) -> Any:
        if isinstance(x, Symbol):
            return function(x)
        return call(Rowwise, (function, [x], -1, True, None, None, _keeps_halves([x])))

    return cast(Function, dispatch)


def interpret(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """`function` of NumPy arrays and numbers. Numbers alone give a number, which stays weak."""
    for argument in arguments:
        if library_name(type(argument)):
            NUMPY.check(argument)
    is_array = [type(argument) not in _CONSTANTS for argument in arguments]
    arrays = [as_array(argument, NUMPY, CPU) for argument in compress(arguments, is_array)]

    def on_symbols(*symbols: Symbol) -> Any:
        remaining = iter(symbols)
        pairs = zip(arguments, is_array, strict=True)
        values = [next(remaining) if wanted else argument for argument, wanted in pairs]
        # The last symbol is a spare, which lets a call of numbers alone be recorded.
        return function(*as_symbols([*values, next(remaining)])[:-1])

    traced = trace(on_symbols, (None,) * (len(arrays) + 1))
    types = [*(type_of(describe(array, 0, NUMPY)) for array in arrays), Type(DType.bool)]
    least_float = DType.float32 if arrays else DType.float64  # for Python's complex numbers
    [kind] = result_types(traced, types, least_float)
    parts = [part for x in arrays for part in ((x.real, x.imag) if np.iscomplexobj(x) else (x,))]
    result, *imag = evaluate(specialise(traced, types, [kind.dtype], least_float), parts)
    if imag:
        result = _joined(result, *imag)
    if kind.weak and not arrays:
        return result.item()
    return (result.copy() if any(np.may_share_memory(result, x) for x in arrays) else result)[()]


def _joined(real: np.ndarray, imag: np.ndarray) -> np.ndarray:
    """Unlike `real + 1j * imag`, this makes no NaN of an infinity."""
    result = np.empty(np.broadcast_shapes(real.shape, imag.shape), np.result_type(real, 1j))
    result.real, result.imag = real, imag
    return result
