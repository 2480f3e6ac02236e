"""The gradient of a RowProblem is another, which reads the forward pass's reductions as inputs."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.arrays import as_function, read
from steelkit._ir.expr.derivatives import has_gate
from steelkit._ir.expr.expressions import Expression, apply, nodes_of, parameters, to_graph
from steelkit._ir.expr.graph import Graph
from steelkit._ir.expr.primitives import ALONG_ROWS
from steelkit._ir.expr.typing import GraphBuilder, Type
from steelkit._ir.problems import RowProblem
from steelkit._ir.view import View
from steelkit._ops.rows import functions
from steelkit._ops.tape.tape import Tape, write_rows
from steelkit._runtime.builder import Builder


def _reductions(graph: Graph) -> list[int]:
    return [at for at, node in enumerate(graph.nodes) if node.op in ALONG_ROWS]


def is_softmax(problem: RowProblem) -> bool:
    if not len(problem.inputs) == len(problem.elements) == len(problem.outputs) == 1:
        return False
    return problem.function == _softmax(problem.inputs[0].dtype, problem.elements[0].dtype)


@functools.cache
def _softmax(given: DType, stored: DType) -> Graph:
    builder = GraphBuilder()
    x, builder.row_length = builder.inputs([Type(given), Type(DType.int32)])
    graph = builder.finish(
        builder.call(functions.traced(functions.softmax, 1, stored), [x]), [stored]
    )
    return to_graph([nodes_of(graph, parameters([given]))[graph.outputs[0]]])


def softmax_gradient(out: DType, gradient: DType, target: DType) -> Graph:
    """y * (g - sum(g * y)). It needs only the result, which the next step mostly keeps anyway."""
    y, g = (each.to(out.widened) for each in parameters([out, gradient]))
    return to_graph([(y * (g - apply("row_sum", g * y))).to(target)])


def may_round_extrema_otherwise(problem: RowProblem) -> bool:
    """Whether a GPU may contract an extremum's elements in one kernel, and not in another.

    The backward pass finds the extremum by comparing them with it.
    """
    graph = problem.function
    extrema = [at for at, x in enumerate(graph.nodes) if x.op in ("row_max", "row_min")]
    nodes = graph.giving(extrema).nodes
    terms = (nodes[at] for x in nodes if x.op in ("add", "subtract") for at in x.arguments)
    return any(term.op == "multiply" and term.dtype.is_float for term in terms)


def with_statistics(builder: Builder, problem: RowProblem) -> tuple[RowProblem, list[View]]:
    """Also storing each reduction, as its last totals; and those arrays, if they may be saved."""
    graph, kept_shape = problem.function, problem.kept_shape
    found, leading = _reductions(graph), problem.leading_shape
    wholes = [
        builder.temporary(kept_shape if leading is None else leading, graph.nodes[at].dtype)
        for at in found
    ]
    shape = (*kept_shape, *[1] * len(problem.reduced_shape))
    views = (View.contiguous(x.slot, x.dtype, shape).broadcast_to(problem.shape) for x in wholes)
    elements, totals, terms = problem.split_outputs(graph.outputs)
    function = Graph(graph.nodes, (*elements, *totals, *found, *terms))
    problem = replace(problem, function=function, totals=(*problem.totals, *views))
    return problem, [] if leading is None else wholes


def pull_back_rows(tape: Tape, problem: RowProblem) -> None:
    if is_softmax(problem):
        [x], [out] = problem.inputs, problem.elements
        inputs, target = (tape.value(out), tape.gradient(out)), tape.target(x)  # type: ignore[arg-type]
        function = softmax_gradient(out.dtype, inputs[1].dtype, target.dtype)
        tape.emit(RowProblem(function, inputs, (target,), (), (), problem.kept_rank))
        return
    elements, totals, sums, others = [], [], [], []
    for view, gradient in zip(problem.inputs, _gradients_of_inputs(tape, problem), strict=True):
        if not tape.wants(view) or gradient.is_constant(0):
            continue
        if not problem.varies_along_rows(view):
            target = tape.target(problem.first_of_rows(view))
            totals.append((target.broadcast_to(problem.shape), gradient))
        elif not view.broadcast_axes:
            elements.append((tape.target(view), gradient))
        elif view.without_repeats().shape == (*[1] * problem.kept_rank, *problem.reduced_shape):
            sums.append((tape.target(view.without_repeats()).broadcast_to(problem.shape), gradient))
        else:
            gradient, stored = _from_stored_reductions(tape.builder, problem, gradient)
            others.append((view, gradient))
            totals += stored
    write_rows(tape.builder, elements, totals, sums, range(problem.kept_rank, len(problem.shape)))
    tape.add([view for view, _ in others], [gradient for _, gradient in others])


def _gradients_of_inputs(tape: Tape, problem: RowProblem) -> list[Expression]:
    graph, (_, totals, _) = problem.function, problem.split_outputs(problem.function.outputs)
    stored = dict(zip(totals, problem.totals, strict=True))  # in which the statistics come last
    known = {at: read(tape.value(stored[at])) for at in _reductions(graph)}
    values = nodes_of(graph, tape.read(problem.inputs), known)
    found = problem.pull_back(values, tape.read_gradients(problem.outputs), tape.is_gated)
    tape.is_gated |= has_gate(graph)
    return found


def _from_stored_reductions(
    builder: Builder, problem: RowProblem, value: Expression
) -> tuple[Expression, Sequence[tuple[View, Expression]]]:
    """The same value without reductions, and the totals that it reads in their place."""
    graph, inputs = as_function([value])
    views = {
        at: problem.for_each_row(builder.temporary, graph.nodes[at].dtype)
        for at in _reductions(graph)
    }
    values = nodes_of(graph, leaves := [*map(read, inputs)])
    rest = nodes_of(graph, leaves, {at: read(view) for at, view in views.items()})
    return rest[graph.outputs[0]], [(view, values[at]) for at, view in views.items()]
