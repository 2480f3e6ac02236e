"""Emitting a user's Graph."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from steelkit._cpu.simd import elementary
from steelkit._cpu.simd.values import Value, constant, intrinsic, larger, smaller, where
from steelkit._expr.graph import Graph, Node
from steelkit._expr.primitives import FLOATING


def _passing_nan(pick: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda x, y: where(x != x, math.nan, pick(x, y)) if x.dtype.is_float else pick(x, y)


_RULES: dict[str, Callable[..., Value]] = {
    **{name: functools.partial(elementary.from_c_library, name) for name in FLOATING},
    **{name: functools.partial(intrinsic, name) for name in ("copysign", "floor", "rint", "sqrt")},
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "quotient": operator.floordiv,
    "negative": operator.neg,
    "absolute": abs,
    "maximum": _passing_nan(larger),
    "minimum": _passing_nan(smaller),
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "invert": operator.invert,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "where": where,
    "exp": elementary.exp,
    "exp2": elementary.exp2,
    "expm1": elementary.expm1,
    "log": elementary.log,
    "log1p": elementary.log1p,
    "tanh": elementary.tanh,
    "erf": elementary.erf,
    "erfc": elementary.erfc,
    "sin": elementary.sin,
    "cos": elementary.cos,
}


def apply(graph: Graph, inputs: Sequence[Value], width: int) -> list[Value]:
    """The graph's outputs as vectors. What depends on scalars alone is computed on scalars."""
    return [output.spread(width) for output in graph.run(inputs, _emit)]


def _emit(node: Node, arguments: list[Value]) -> Value:
    if node.op == "constant":
        return constant(node.value, node.dtype)
    if node.op == "cast":
        return arguments[0].to(node.dtype)
    return _RULES[node.op](*arguments)
