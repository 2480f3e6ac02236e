"""User functions and threads."""

from collections.abc import Callable
from typing import Any

from steelkit import _threads
from steelkit._expr.trace import Op
from steelkit._stand_ins import has_stand_in


@has_stand_in
def op(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, to be traced only at its first use. That freezes the values it captured.

    A plain function is traced at every call, which takes a few microseconds for each operation.

    >>> add = sk.op(lambda x, y: x + y)
    >>> sk.reduce(add, np.array([1, 2, 3]), 0)
    array(6)
    """
    if not callable(function):
        raise TypeError(f"op: expected a function, got {type(function).__name__}")
    return Op(function)


def set_num_threads(n: int) -> None:
    """Let CPU kernels use `n` threads, the caller's included. Results do not depend on it."""
    _threads.set_count(n)


def get_num_threads() -> int:
    """How many threads CPU kernels use: by default, as many as this process has cores for."""
    return _threads.count()
