"""What a mask function can be over a whole tile of queries and keys, by interval arithmetic.

A part of the function that reads only one side of the tile, such as `doc[i]` or `j % 32`, needs no
rule: a kernel evaluates it along that side, and takes its least and greatest value. From those,
the rules here bound the parts in which the two sides meet.

Intervals are in float64. Their ends are NaN where nothing is known: where an integer may wrap or
is too large to be held exactly, where a float may not be finite, and after an operation that has
no rule. A bool's interval is (surely true, possibly true).
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.composites import maximum, minimum, where
from steelkit._ir.expr.graph import Graph, Node
from steelkit._ir.expr.symbols import Symbol, Table, apply, as_symbols, cast
from steelkit._ir.expr.trace import Indexed, trace
from steelkit._ir.expr.typing import Type, specialise

BATCH, HEAD, QUERY, KEY, FIRST_OPERAND = range(5)  # the numbers of a mask's inputs

EMPTY, PARTIAL, FULL = range(3)  # a tile keeps no score, may keep some, or keeps all as they are

_LARGEST_EXACT_INTEGER = 2.0**53 - 1
_MAX_JOINT_NODES = 128  # each takes some twenty to bound, so more would slow compiling


class Bounds(NamedTuple):
    """The first two take the mask's inputs, and give at least one value. None of those is NaN."""

    by_row: Graph  # does not read j
    by_key: Graph  # reads neither h nor i
    kind: Graph  # the operands, then the least and the greatest of each of those values -> int8


class _Interval(NamedTuple):
    least: Any
    greatest: Any


@functools.lru_cache(maxsize=256)
def bounds_of(mask: Graph, operands: int) -> Bounds:
    """A tile that `kind` calls PARTIAL may yet be either of the others."""
    joint = [at for at, read in enumerate(mask.sources) if KEY in read and read & {HEAD, QUERY}]
    joint = joint[-_MAX_JOINT_NODES:]
    met = {*mask.outputs, *(argument for at in joint for argument in mask.nodes[at].arguments)}
    arrays = {
        node.arguments[0]: len(node.arguments) - 1 for node in mask.nodes if node.op == "lookup"
    }
    sides = [at for at in sorted(met) if mask.nodes[at].op != "constant" and at not in arrays]
    of_rows = [at for at in sides if KEY not in mask.sources[at]]
    of_keys = [at for at in sides if at not in of_rows and not mask.sources[at] & {HEAD, QUERY}]
    by_row, by_key = _side(mask, of_rows), _side(mask, of_keys)

    parameters: list[Indexed | None] = [None] * operands
    types = [Type(DType.bool)] * operands
    for at, rank in arrays.items():
        number = int(mask.nodes[at].value) - FIRST_OPERAND
        parameters[number], types[number] = Indexed(rank), Type(mask.nodes[at].dtype)
    types += [
        Type(dtype) for dtype in by_row.output_dtypes + by_key.output_dtypes for _ in range(2)
    ]

    def kind(*symbols: Symbol) -> Symbol:
        ends = [*map(_Interval, symbols[operands::2], symbols[operands + 1 :: 2])]
        given = dict(zip(of_rows, ends, strict=False))
        given |= zip(of_keys, ends[len(by_row.outputs) :], strict=False)
        found: dict[int, Any] = {}
        for at in sorted(met.union(joint)):
            node = mask.nodes[at]
            if at in arrays:
                found[at] = symbols[int(node.value) - FIRST_OPERAND]
            elif at in given:
                found[at] = _settled(given[at], node.dtype)
            elif at in joint:
                found[at] = _bound(node, [found[argument] for argument in node.arguments], mask)
            else:
                found[at] = _without_rule(node, symbols[-1])
        surely, possibly = found[mask.outputs[0]]
        return where(surely, FULL, where(possibly, PARTIAL, EMPTY))

    traced = trace(kind, (*parameters, *[None] * (len(types) - operands)))
    return Bounds(by_row, by_key, specialise(traced, types, [DType.int8]))


def _side(mask: Graph, positions: Sequence[int]) -> Graph:
    """These nodes, as types whose minimum every back end can take, and with infinity for NaN."""
    nodes = list(mask.nodes)

    def add(op: str, dtype: DType, *arguments: int, value: float = 0) -> int:
        nodes.append(Node(op, dtype, arguments, value))
        return len(nodes) - 1

    def ordered(at: int) -> int:
        dtype = nodes[at].dtype
        if dtype.is_float:
            is_number = add("equal", DType.bool, at, at)
            return add("where", dtype, is_number, at, add("constant", dtype, value=math.inf))
        return add("cast", DType.int32 if np.can_cast(dtype.numpy, "i4") else DType.float64, at)

    def widened(at: int) -> int:
        return add("cast", dtype.widened, at) if (dtype := nodes[at].dtype).is_storage_only else at

    outputs = [ordered(widened(at)) for at in positions] or [add("constant", DType.int32)]
    return Graph(tuple(nodes), ()).giving(outputs)


def _settled(interval: _Interval, dtype: DType) -> _Interval:
    """The interval of a `dtype` whose values, before they are rounded or wrapped, lie in this."""
    if dtype is DType.bool:
        return _Interval(*(cast(end, dtype) for end in interval))
    if dtype.is_float:
        interval = _Interval(*(cast(end, dtype) for end in interval))  # rounding keeps the order
    least, greatest = (cast(end, DType.float64) for end in interval)
    largest = float(np.finfo(float).max) if dtype.is_float else _LARGEST_EXACT_INTEGER
    lowest, highest = map(float, dtype.limits)
    is_known = (least >= max(lowest, -largest)) & (greatest <= min(highest, largest))
    return _only_if(is_known, _Interval(least, greatest))


def _only_if(condition: Symbol, interval: _Interval) -> _Interval:
    return _Interval(*(where(condition, end, math.nan) for end in interval))


def _without_rule(node: Node, anything: Symbol) -> _Interval:
    """For a constant, or for a node of which nothing is known."""
    ends: Sequence[float] = (False, True) if node.dtype is DType.bool else (math.nan, math.nan)
    if node.op == "constant":
        ends = [float(node.value)] * 2
    *symbols, _ = as_symbols([*map(np.float64, ends), anything])
    return _settled(_Interval(*symbols), node.dtype)


def _bound(node: Node, arguments: list[Any], mask: Graph) -> _Interval:
    source = mask.nodes[node.arguments[-1]].dtype
    if node.op == "lookup":
        return _lookup(node.dtype, *arguments)
    if node.op == "where":
        return _where(*arguments)
    if source is DType.bool and node.op in _LOGIC:
        return _LOGIC[node.op](*arguments)
    if source is DType.bool:
        arguments = [_settled(argument, DType.int8) for argument in arguments]
    if node.op in _COMPARISONS:
        return _COMPARISONS[node.op](*arguments)
    if node.op == "cast" and not node.dtype.is_storage_only:  # which a back end may round twice
        return _cast(arguments[0], source, node.dtype)
    if node.op == "multiply" and node.arguments[0] == node.arguments[1]:
        arguments = [_absolute(arguments[0])] * 2
    if node.op in _ARITHMETIC:
        return _settled(_ARITHMETIC[node.op](*arguments), node.dtype)
    return _without_rule(node, arguments[0].least)


def _lookup(dtype: DType, table: Table, *indices: _Interval) -> _Interval:
    """Known where a whole tile reads one element, as from a table of blocks."""
    is_one = functools.reduce(Symbol.__and__, (least == greatest for least, greatest in indices))
    element = table[tuple(cast(index.least, DType.int32) for index in indices)]
    if dtype is DType.bool:
        return _Interval(is_one & element, ~is_one | element)
    return _only_if(is_one, _settled(_Interval(element, element), dtype))


def _where(condition: _Interval, x: _Interval, y: _Interval) -> _Interval:
    surely, possibly = condition
    either = minimum(x.least, y.least), maximum(x.greatest, y.greatest)
    ends = zip(x, either, y, strict=True)
    return _Interval(*(where(surely, a, where(possibly, both, b)) for a, both, b in ends))


def _cast(x: _Interval, source: DType, dtype: DType) -> _Interval:
    if dtype is DType.bool:
        return _Interval((x.least > 0) | (x.greatest < 0), ~((x.least == 0) & (x.greatest == 0)))
    if source.is_float and dtype.is_integer:
        x = _Interval(*map(_truncated, x))
    return _settled(x, dtype)


def _truncated(x: Symbol) -> Symbol:
    return apply("copysign", apply("floor", abs(x)), x)


def _corners(combine: Callable[[Any, Any], Any], x: _Interval, y: _Interval) -> _Interval:
    """For a function that is monotonic in each argument."""
    values = [combine(*pair) for pair in itertools.product(x, y)]
    return _Interval(functools.reduce(minimum, values), functools.reduce(maximum, values))


def _quotients(x: _Interval, y: _Interval) -> _Interval:
    return _only_if((y.least > 0) | (y.greatest < 0), _corners(Symbol.__truediv__, x, y))


def _absolute(x: _Interval) -> _Interval:
    return _Interval(maximum(maximum(x.least, -x.greatest), 0), maximum(-x.least, x.greatest))


def _equal(x: _Interval, y: _Interval) -> _Interval:
    are_one = (x.least == y.greatest) & (x.greatest == y.least)
    return _Interval(are_one, ~((x.greatest < y.least) | (y.greatest < x.least)))


def _not(x: _Interval) -> _Interval:
    return _Interval(~x.greatest, ~x.least)


def _by_ends(op: str) -> Callable[..., _Interval]:
    """For a function that never falls as an argument rises."""
    return lambda *intervals: _Interval(*map(functools.partial(apply, op), *intervals))


_ARITHMETIC: dict[str, Callable[..., _Interval]] = {
    **{op: _by_ends(op) for op in ("add", "maximum", "minimum", "floor", "rint", "sqrt")},
    "subtract": lambda x, y: _Interval(x.least - y.greatest, x.greatest - y.least),
    "negative": lambda x: _Interval(-x.greatest, -x.least),
    "absolute": _absolute,
    "multiply": functools.partial(_corners, Symbol.__mul__),
    "divide": _quotients,
    "quotient": lambda x, y: _Interval(*map(_truncated, _quotients(x, y))),
}

# "Possibly" is the denial of a comparison, so that NaN makes it true.
_COMPARISONS: dict[str, Callable[..., _Interval]] = {
    "less": lambda x, y: _Interval(x.greatest < y.least, ~(x.least >= y.greatest)),
    "less_equal": lambda x, y: _Interval(x.greatest <= y.least, ~(x.least > y.greatest)),
    "equal": _equal,
    "not_equal": lambda x, y: _not(_equal(x, y)),
}

_LOGIC: dict[str, Callable[..., _Interval]] = {
    "and": _by_ends("and"),
    "or": _by_ends("or"),
    "invert": _not,
    "xor": lambda x, y: _Interval(
        (x.least & ~y.greatest) | (y.least & ~x.greatest),
        (x.greatest & ~y.least) | (y.greatest & ~x.least),
    ),
}
