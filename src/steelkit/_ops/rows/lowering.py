"""From a traced function of elements and rows to a MapProblem or a RowProblem."""

import math
from collections.abc import Sequence
from dataclasses import replace

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.arrays import as_function, read
from steelkit._ir.expr.expressions import Expression, nodes_of
from steelkit._ir.expr.graph import Graph
from steelkit._ir.expr.primitives import ALONG_ROWS
from steelkit._ir.expr.trace import Trace
from steelkit._ir.expr.typing import GraphBuilder, Type, type_of
from steelkit._ir.problems.rows import RowProblem, identity_of
from steelkit._ir.view import Iota, Operand, Shape, View, first_along, in_parts
from steelkit._ops.folds.carries import least_float_of, stored_dtype
from steelkit._ops.folds.reductions import result_shape
from steelkit._ops.tape.tape import write
from steelkit._runtime.builder import Builder


def typed(
    builder: Builder,
    function: Trace,
    inputs: Sequence[Operand],
    named: Sequence[DType | None],
    length: Iota | None = None,
    rounds: bool = True,
) -> tuple[Graph, list[DType]]:
    """Its Graph and its results' dtypes. Given a row's `length`, its last input, it may reduce."""
    types = [*map(type_of, inputs)]
    least_float = least_float_of(inputs, named)
    graph = GraphBuilder(least_float)
    values = graph.inputs(types if length is None else [*types, Type(length.dtype)])
    graph.row_length = None if length is None else values.pop()
    found = graph.call(function, values)
    dtypes = [
        dtype
        or stored_dtype(graph.common_type([value]), types * rounds, builder.library, least_float)
        for value, dtype in zip(found, named, strict=True)
    ]
    return graph.finish(found, dtypes), dtypes


def lower_rows(
    builder: Builder,
    function: Trace,
    inputs: Sequence[Operand],
    shape: Shape,
    reduced: Sequence[int],
    named: Sequence[DType | None],
    are_totals: Sequence[bool],
    keepdims: bool = False,
    rounds: bool = True,
) -> None:
    """Into new results. The inputs broadcast to `shape`."""
    length = Iota.constant(math.prod(shape[axis] for axis in reduced), shape)
    graph, dtypes = typed(builder, function, inputs, named, length, rounds)
    results = []
    for dtype, is_total in zip(dtypes, are_totals, strict=True):
        result = builder.result(
            result_shape(shape, reduced, keepdims) if is_total else shape, dtype
        )
        for axis in reduced if is_total and not keepdims else ():
            result = result.insert_axis(axis)
        results.append(result)
    operands = in_parts([*(x.broadcast_to(shape) for x in inputs), length])
    emit_rows(builder, graph, operands, results, are_totals, shape, reduced)


def emit_rows(
    builder: Builder,
    graph: Graph,
    inputs: Sequence[Operand],
    results: Sequence[View],
    are_totals: Sequence[bool],
    shape: Shape,
    reduced: Sequence[int],
) -> None:
    """The totals have size 1 on the reduced axes."""
    is_empty = any(shape[axis] == 0 for axis in reduced)
    known = _of_nothing(graph, shape) if is_empty else {}
    if is_empty:
        inputs = [first_along(x, reduced) for x in inputs]
    nodes = nodes_of(graph, [*map(read, inputs)], known)
    flags = [flag for view, flag in zip(results, are_totals, strict=True) for _ in view.parts]
    pairs = [*zip(in_parts(results), (nodes[at] for at in graph.outputs), strict=True)]
    elements, totals = (
        [pair for pair, flag in zip(pairs, flags, strict=True) if flag == wanted]
        for wanted in (False, True)
    )
    if 0 in shape:
        write(builder, totals)
        return
    function, read_inputs = as_function([value for _, value in (*elements, *totals)])
    groups = [[view for view, _ in group] for group in (elements, totals, [])]
    problem = RowProblem.arranged(function, read_inputs, groups, shape, reduced)
    kept_rank = len(shape) - len(reduced)
    if [*reduced] == [*range(kept_rank, len(shape))]:
        problem = replace(problem, leading_shape=shape[:kept_rank])
    builder.problems.append(problem)


def _of_nothing(graph: Graph, shape: Shape) -> dict[int, Expression]:
    """The value of each reduction over an empty row."""
    if any(node.op in ("row_max", "row_min") for node in graph.nodes):
        raise ValueError(f"a reduced axis of shape {shape} is empty, but needs an element")
    nodes = enumerate(graph.nodes)
    return {at: identity_of(x.op, x.dtype) for at, x in nodes if x.op in ALONG_ROWS}
