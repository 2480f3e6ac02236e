"""Compiled programs."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

from steelkit._frameworks.compiler.function import Compiled

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def compile(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`function` as one program: its steelkit calls are fused, and run with no Python between them.

    It is traced once for each signature, on stand-ins for its array arguments. Those have shapes,
    views, operators and indexing, but no values. Captured arrays are read in place at each call.

    >>> weight = np.eye(2, dtype=np.float32)
    >>> def step(cache, position, x):
    ...     cache[position] = sk.math.relu(x @ weight) + 1
    ...     return sk.sum(cache, axis=0)
    >>> cache, x = np.zeros((3, 2), np.float32), np.array([[4, -4]], np.float32)
    >>> sk.compile(step)(cache, np.array([1]), x)
    array([5., 1.], dtype=float32)
    """
    if not callable(function):
        raise TypeError(f"compile: expected a function, got {type(function).__name__}")
    return cast("Callable[Parameters, Result]", Compiled(function))
