"""Letting a function of Symbols work on NumPy arrays too, with the same meaning."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from steelkit._arrays.arguments import as_operand, describe, library_of
from steelkit._arrays.library import CPU
from steelkit._arrays.numpy_arrays import NUMPY
from steelkit._expr.evaluate import evaluate
from steelkit._expr.trace import Symbol, trace
from steelkit._expr.typing import result_types, specialise, type_of

Function = TypeVar("Function", bound=Callable[..., Any])


def elementwise(function: Function) -> Function:
    """Without a Symbol among its arguments, `function` is traced and then interpreted."""

    @functools.wraps(function)
    def dispatch(*arguments: Any, **keywords: Any) -> Any:
        if keywords:
            arguments = inspect.signature(function).bind(*arguments, **keywords).args
        if any(isinstance(argument, Symbol) for argument in arguments):
            return function(*arguments)
        return interpret(function, arguments)

    return cast(Function, dispatch)


def interpret(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """`function` of NumPy arrays and numbers. Numbers alone give a number, which stays weak."""
    for argument in arguments:
        if library := library_of(type(argument)):
            if library is not NUMPY:
                raise TypeError(
                    f"sk.math takes traced values and NumPy arrays, not {library.name}'s"
                )
            library.check(argument)
    values = [as_operand(argument, NUMPY, CPU) for argument in arguments if argument is not None]

    def with_nones(*symbols: Symbol) -> Any:
        remaining = iter(symbols)
        return function(*(None if argument is None else next(remaining) for argument in arguments))

    traced = trace(with_nones, (None,) * len(values))
    types = [type_of(describe(value, 0, NUMPY)) for value in values]
    [kind] = result_types(traced, types)
    [result] = evaluate(specialise(traced, types, [kind.dtype]), values)
    if kind.weak and not any(isinstance(value, np.ndarray) for value in values):
        return result.item()
    return result[()]
