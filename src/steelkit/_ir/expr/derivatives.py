"""Reverse-mode differentiation of a Graph.

A gradient has the dtype in which its value is computed, so never a half, and is the constant 0
where nothing flows. At a kink the rules are PyTorch's: `abs` has slope 0, and a tie in `maximum`
or `minimum` is split evenly.

A branch that is not taken gets a gradient of 0, and its slope may be infinite or NaN. So below such
a *gate*, gradients are multiplied by `times`, in which 0 wins. Elsewhere that would only cost time.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

from steelkit._ir.expr.expressions import Expression, apply, constant, nodes_of, times, where
from steelkit._ir.expr.graph import Graph
from steelkit._ir.expr.primitives import ALONG_ROWS

# From the gradient g of a result r, r itself and the arguments, to the gradient of each argument.
Rule: TypeAlias = Callable[..., Sequence[Expression]]

_LOG_2, _LOG_10, _GAUSSIAN = math.log(2), math.log(10), 2 / math.sqrt(math.pi)

_CHOICES = {"where", "maximum", "minimum", "absolute", "row_max", "row_min"}
# A root's infinite slope at 0 meets that of a square, and a vanishing tail an argument's overflow.
_GATES = {*_CHOICES, "times", "hypot", "sqrt", "pow", "exp", "exp2", "expm1", "erf", "erfc"}
_WITHOUT_SLOPES = {*_CHOICES, "times", "add", "subtract", "negative", "cast", "row_sum"}


def zero_like(value: Expression) -> Expression:
    return constant(0, value.dtype.widened)


def _share(gradient: Expression, loses: Expression, ties: Expression) -> Expression:
    return where(loses, 0, where(ties, gradient * 0.5, gradient))


def _sign(x: Expression) -> Expression:
    return apply("copysign", 1, x)


def _bell(x: Expression) -> Expression:
    return apply("exp", -(x * x)) * _GAUSSIAN


def _power(g: Expression, r: Expression, x: Expression, y: Expression) -> list[Expression]:
    by_base = where(y.equals(0), 0, y * apply("pow", x, y - 1))
    by_exponent = where(x.equals(0) & (y >= 0), 0, r * apply("log", x))
    return [g * by_base, g * by_exponent]


def _angle(g: Expression, r: Expression, y: Expression, x: Expression) -> list[Expression]:
    radius = _or_one(apply("hypot", x, y))
    return [g * (x / radius) / radius, -g * (y / radius) / radius]


def _or_one(radius: Expression) -> Expression:
    """As a divisor that makes slopes 0 at the origin, as that of `abs` is."""
    return where(radius.equals(0), 1, radius)


def _cosine_of_angle(sine: Expression) -> Expression:
    return apply("sqrt", (1 - sine) * (1 + sine))


def among_ties(element: Expression, extremum: Expression) -> Expression:
    """1 for each element that equals it."""
    return where(extremum.equals(extremum), element.equals(extremum).to(extremum.dtype), math.nan)


def _among_row(g: Expression, r: Expression, x: Expression) -> list[Expression]:
    weight = among_ties(x, r)
    return [times(weight, g / apply("row_sum", weight))]


RULES: dict[str, Rule] = {
    "add": lambda g, r, x, y: [g, g],
    "subtract": lambda g, r, x, y: [g, -g],
    "multiply": lambda g, r, x, y: [g * y, g * x],
    "times": lambda g, r, x, y: [times(g, y), times(g, x)],
    "negative": lambda g, r, x: [-g],
    "absolute": lambda g, r, x: [where(x.equals(0), 0, g * _sign(x))],
    "maximum": lambda g, r, x, y: [_share(g, x < y, x.equals(y)), _share(g, y < x, x.equals(y))],
    "minimum": lambda g, r, x, y: [_share(g, x > y, x.equals(y)), _share(g, y > x, x.equals(y))],
    "where": lambda g, r, c, x, y: [zero_like(c), where(c, g, 0), where(c, 0, g)],
    "divide": lambda g, r, x, y: [g / y, -(g / y) * r],
    "sqrt": lambda g, r, x: [g * 0.5 / r],
    "cbrt": lambda g, r, x: [g / (3 * r * r)],
    "hypot": lambda g, r, x, y: [g * (x / _or_one(r)), g * (y / _or_one(r))],
    "pow": _power,
    "fmod": lambda g, r, x, y: [g, -g * apply("rint", (x - r) / y)],
    "copysign": lambda g, r, x, y: [g * _sign(x) * _sign(y), zero_like(y)],
    "floor": lambda g, r, x: [zero_like(x)],
    "rint": lambda g, r, x: [zero_like(x)],
    "exp": lambda g, r, x: [times(g, r)],
    "exp2": lambda g, r, x: [times(g, r) * _LOG_2],
    "expm1": lambda g, r, x: [times(g, apply("exp", x))],
    "log": lambda g, r, x: [g / x],
    "log2": lambda g, r, x: [g / (x * _LOG_2)],
    "log10": lambda g, r, x: [g / (x * _LOG_10)],
    "log1p": lambda g, r, x: [g / (1 + x)],
    "erf": lambda g, r, x: [times(g, _bell(x))],
    "erfc": lambda g, r, x: [-times(g, _bell(x))],
    "sin": lambda g, r, x: [g * apply("cos", x)],
    "cos": lambda g, r, x: [-g * apply("sin", x)],
    "tan": lambda g, r, x: [g * (1 + r * r)],
    "asin": lambda g, r, x: [g / _cosine_of_angle(x)],
    "acos": lambda g, r, x: [-g / _cosine_of_angle(x)],
    "atan": lambda g, r, x: [g / (1 + x * x)],
    "atan2": _angle,
    "sinh": lambda g, r, x: [g * apply("cosh", x)],
    "cosh": lambda g, r, x: [g * apply("sinh", x)],
    "tanh": lambda g, r, x: [g * (1 - r * r)],
    "asinh": lambda g, r, x: [g / apply("hypot", x, 1)],
    "acosh": lambda g, r, x: [g / (apply("sqrt", x - 1) * apply("sqrt", x + 1))],
    "atanh": lambda g, r, x: [g / ((1 - x) * (1 + x))],
    "row_sum": lambda g, r, x: [g],
    "row_max": _among_row,
    "row_min": _among_row,
    "row_peak": lambda g, r, x: [zero_like(x)],
    "row_pivot": lambda g, r, x: [zero_like(x)],
    "cast": lambda g, r, x: [g.to(x.dtype.widened)],
    "reinterpret": lambda g, r, x: [zero_like(x)],
}


def has_gate(graph: Graph) -> bool:
    return any(node.op in _GATES and node.dtype.is_float for node in graph.nodes)


def has_choice(graph: Graph) -> bool:
    return any(node.op in _CHOICES and node.dtype.is_float for node in graph.nodes)


def gradients_of_nodes(
    graph: Graph,
    values: Sequence[Expression],
    gradients: Sequence[Expression],
    are_gated: bool = False,
    per_row: Collection[int] = (),
    totals: Collection[int] = (),
) -> list[Expression]:
    """From the value of each node, and the gradient of each output. They stop at a lookup.

    In a row function, the nodes `per_row` are the same along a row, and get the whole row's
    gradient. So have the outputs whose numbers are among `totals`.
    """
    found, of_elements = ([zero_like(value) for value in values] for _ in range(2))
    gated = set(graph.outputs if are_gated else ())

    def receive(positions: Sequence[int], shares: Sequence[Expression], is_whole: bool) -> None:
        for position, share in zip(positions, shares, strict=True):
            if values[position].dtype.is_float:
                sums = of_elements if position in per_row and not is_whole else found
                sums[position] += share.to(sums[position].dtype)

    for number, (output, gradient) in enumerate(zip(graph.outputs, gradients, strict=True)):
        receive([output], [gradient], number in totals)
    for position, node in reversed(list(enumerate(graph.nodes))):
        if not of_elements[position].is_constant(0):
            found[position] += apply("row_sum", of_elements[position])
        gradient = found[position]
        if not node.arguments or node.op == "lookup" or gradient.is_constant(0):
            continue
        rule, known = RULES[node.op], [values[at] for at in (position, *node.arguments)]
        if position in gated and node.op not in _WITHOUT_SLOPES:
            slopes = rule(constant(1, gradient.dtype), *known)
            shares: Sequence[Expression] = [times(gradient, x.to(gradient.dtype)) for x in slopes]
        else:
            shares = rule(gradient, *known)
        receive(node.arguments, shares, position in per_row and node.op not in ALONG_ROWS)
        if position in gated or node.op in _GATES:
            gated.update(node.arguments)
    return found


def pull_back(
    graph: Graph,
    arguments: Sequence[Expression],
    gradients: Sequence[Expression],
    are_gated: bool = False,
) -> list[Expression]:
    """The gradient of each argument, given that of each output, which may have passed a gate."""
    of_nodes = gradients_of_nodes(graph, nodes_of(graph, arguments), gradients, are_gated)
    found = [zero_like(argument) for argument in arguments]
    for node, gradient in zip(graph.nodes, of_nodes, strict=True):
        if node.op == "input":
            found[int(node.value)] += gradient
    return found
