"""User functions, threads and batch invariance."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import ParamSpec, TypeVar, cast

from steelkit import _invariance, _threads
from steelkit._frameworks.dynamo import has_stand_in
from steelkit._ir.expr.trace import FrozenFunction

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


@has_stand_in
def op(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`function`, to be traced only at its first use. That freezes the values it captured.

    A plain function is traced at every call, which takes a few microseconds for each operation.

    >>> add = sk.op(lambda x, y: x + y)
    >>> sk.reduce(add, np.array([1, 2, 3]), 0)
    array(6)
    """
    if not callable(function):
        raise TypeError(f"op: expected a function, got {type(function).__name__}")
    return cast("Callable[Parameters, Result]", FrozenFunction(function))


def batch_invariant() -> AbstractContextManager[None]:
    """Within it, on this thread, a token's results have the same bits whatever else is in its call.

    >>> x, w = np.random.default_rng(0).standard_normal((2, 99, 99), np.float32)
    >>> with sk.batch_invariant():
    ...     np.array_equal(sk.matmul(x, w)[7], sk.matmul(x[7], w))
    True
    """
    return _invariance.turned_on()


def set_num_threads(n: int) -> None:
    """Let CPU kernels use `n` threads, the caller's included. Results do not depend on it.

    >>> before = sk.get_num_threads()
    >>> sk.set_num_threads(1)
    >>> sk.get_num_threads()
    1
    >>> sk.set_num_threads(before)
    """
    _threads.set_count(n)


def get_num_threads() -> int:
    """How many threads CPU kernels use: by default, as many as this process has cores for.

    >>> sk.get_num_threads() >= 1
    True
    """
    return _threads.count()
