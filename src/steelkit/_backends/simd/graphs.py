"""Emitting a user's Graph."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from steelkit._backends.simd import elementary
from steelkit._backends.simd.function import Function, current
from steelkit._backends.simd.values import Value, constant, fma, intrinsic, larger, smaller, where
from steelkit._ir.expr.expressions import Expression, to_graph
from steelkit._ir.expr.graph import Graph, Node
from steelkit._ir.expr.primitives import FLOATING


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
    "fma": fma,
    "times": lambda x, y: where((x == 0) | (y == 0), 0, x * y),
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

# These take dozens of instructions, or a loop. LLVM's time grows with the square of their number,
# so a function with very many of them calls one shared copy of each.
_LONG_OPS = {*FLOATING, "quotient"} - {"divide", "copysign", "floor", "rint", "sqrt"}
_MAX_INLINED = 64


def apply(graph: Graph, inputs: Sequence[Any], width: int) -> list[Value]:
    """The graph's outputs as vectors. What depends on scalars alone is computed on scalars."""
    return Partial(graph).results(dict(enumerate(inputs)), width)


@functools.lru_cache(maxsize=256)
def contracted(graph: Graph) -> Graph:
    """With an FMA for each sum or difference of a product. Only this module can emit the result."""
    values: list[Expression] = []
    for op, dtype, arguments, value in graph.nodes:
        given = [values[at] for at in arguments]
        if op in ("add", "subtract") and dtype.is_float and "multiply" in (x.op for x in given):
            first, second = given
            if second.op == "multiply":
                x, y = second.arguments
                op, given = "fma", [_negated(x) if op == "subtract" else x, y, first]
            else:
                op, given = (
                    "fma",
                    [*first.arguments, _negated(second) if op == "subtract" else second],
                )
        values.append(Expression(op, dtype, given, value))
    return to_graph([values[at] for at in graph.outputs])


class Partial:
    """A graph that is given its inputs, by number, a few at a time.

    Each node is emitted as soon as it can be, so work that a loop does not affect stays outside it.
    """

    def __init__(self, graph: Graph, values: Mapping[int, Any] | None = None) -> None:
        self.graph, self._values = graph, values or {}

    def given(self, inputs: Mapping[int, Any]) -> "Partial":
        values = dict(self._values)
        is_long = sum(node.op in _LONG_OPS for node in self.graph.nodes) > _MAX_INLINED
        for at, node in enumerate(self.graph.nodes):
            if node.op == "input":
                if node.value in inputs:
                    values[at] = inputs[int(node.value)]
            elif at not in values and all(argument in values for argument in node.arguments):
                emit = _emit_call if is_long and node.op in _LONG_OPS else _emit
                values[at] = emit(node, [values[argument] for argument in node.arguments])
        return Partial(self.graph, values)

    def results(self, last_inputs: Mapping[int, Any], width: int) -> list[Value]:
        values = self.given(last_inputs)._values
        return [values[output].spread(width) for output in self.graph.outputs]


def _negated(x: Expression) -> Expression:
    return Expression("negative", x.dtype, [x])


def _emit(node: Node, arguments: list[Any]) -> Any:
    if node.op == "size":
        return arguments[0].shape[int(node.value)].to(node.dtype)
    if node.op == "lookup":
        return arguments[0].gather(arguments[1:])
    if node.op == "constant":
        return constant(node.value, node.dtype)
    if node.op == "cast":
        return arguments[0].to(node.dtype)
    if node.op == "reinterpret":
        return arguments[0].bits_as(node.dtype)
    return _RULES[node.op](*arguments)


def _emit_call(node: Node, arguments: list[Value]) -> Value:
    caller, width = current(), max(argument.width for argument in arguments)
    name = f"shared_{node.op}_{node.dtype}x{width}"
    parameters = [Value(node.dtype, width, f"%x{number}") for number in range(len(arguments))]
    if name not in caller.subroutines:
        callee = Function(caller.target)
        callee.declarations = caller.declarations
        with callee.emitting():
            result = _emit(node, parameters)
        caller.subroutines[name] = callee.definition(name, ", ".join(map(str, parameters)), result)
    passed = ", ".join(str(argument.spread(width)) for argument in arguments)
    return Value.emit(node.dtype, width, f"call {parameters[0].type} @{name}({passed})")
