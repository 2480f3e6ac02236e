"""The gradients of attention. A back end has the kernels; this states their inputs."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.arrays import read
from steelkit._ir.expr.bounds import BATCH, FIRST_OPERAND, HEAD, KEY
from steelkit._ir.expr.derivatives import gradients_of_nodes, pull_back
from steelkit._ir.expr.expressions import (
    Expression,
    apply,
    call,
    constant,
    nodes_of,
    parameters,
    to_graph,
    where,
)
from steelkit._ir.expr.graph import Graph
from steelkit._ir.problems import AttentionGradientProblem, AttentionProblem, Scatter
from steelkit._ir.view import View, only_views
from steelkit._ops.tape.tape import NotDifferentiable, Tape, write, write_sum


def pull_back_attention(tape: Tape, problem: AttentionProblem) -> None:
    """`row_max` counts as a constant, and so `log_sum` has the derivatives of the lse."""
    if problem.pages and (tape.wants(problem.k) or tape.wants(problem.v)):
        raise NotDifferentiable("pages get no gradients; detach key and value, or pass cu_seq_k")
    out, row_max, log_sum, origin = map(tape.value, (problem.out, *problem.statistics))
    d_out = tape.gradient(problem.out) if tape.is_reached(problem.out) else _zeros(tape, out)
    delta = _delta(tape, problem, d_out)
    if tape.wants(problem.sinks):
        sinks = problem.sinks.insert_axis(-1).broadcast_to(delta.shape)
        sink = read(sinks).to(problem.accumulator)
        below_max = where(sink.equals(read(row_max)), 0, sink - read(row_max))  # both may be +inf
        # A sink is a key without a value.
        d_sink = -apply("exp", below_max - read(log_sum)) * read(delta)
        has_none = sink.equals(-math.inf) | read(row_max).equals(-math.inf)  # or is in no sequence
        tape.add([sinks], [where(has_none, 0, d_sink)])

    afterwards: list[tuple[View, View]] = []

    def target(view: View, is_suitable: bool) -> View:
        if is_suitable and tape.wants(view):
            return tape.target(view)
        afterwards.append((view, tape.builder.temporary(view.shape, problem.accumulator)))
        return afterwards[-1][1]

    def for_matrix(view: View) -> View:
        return target(view, view.shape[-1] == 1 or view.strides[-1] == 1)

    def scatter(view: View, reads: Sequence[Graph]) -> Scatter:
        is_suitable = view.strides == View.contiguous(0, view.dtype, view.shape).strides
        is_suitable &= view.dtype is problem.accumulator
        return Scatter(target(view, is_suitable), tuple(reads))

    dq = for_matrix(problem.q) if tape.wants(problem.q) else None
    wants_keys = tape.wants(problem.k) or tape.wants(problem.v)
    dk, dv = map(for_matrix, (problem.k, problem.v)) if wants_keys else (None, None)
    scatters = tuple(scatter(view, reads) for view, reads in _reads(tape, problem) if reads)
    if dq or dk or scatters:
        forward = replace(problem, out=out, lse=None, sinks=None)
        forward = replace(forward, row_max=row_max, log_sum=log_sum, origin=origin)
        slope = _score_and_slope(problem)
        tape.emit(AttentionGradientProblem(forward, d_out, delta, slope, dq, dk, dv, scatters))
    for view, gradient in afterwards:
        tape.add([view], [read(gradient)])


def _zeros(tape: Tape, like: View) -> View:
    row = tape.builder.temporary(like.shape[-1:], like.dtype)
    tape.builder.clear(row)
    return row.broadcast_to(like.shape)


def _delta(tape: Tape, problem: AttentionProblem, d_out: View) -> View:
    wide = problem.accumulator
    dots = tape.builder.temporary(d_out.shape[:-1], wide)
    out = read(tape.value(problem.out)).to(wide)
    terms = where(out.equals(0), 0, read(d_out).to(wide) * out)  # a row with no key ignores d_out
    write_sum(tape.builder, dots.insert_axis(-1, d_out.shape[-1]), terms)
    reached = [*filter(tape.is_reached, only_views([problem.lse, problem.log_sum]))]
    if not reached:
        return dots
    delta, d_lses = tape.builder.temporary(dots.shape, wide), tape.read_gradients(reached)
    write(tape.builder, [(delta, functools.reduce(operator.sub, d_lses, read(dots)))])
    return delta


def _arguments(problem: AttentionProblem) -> list[Expression]:
    """Those of a score_mod, and then the query's row."""
    dtypes = [*[DType.int32] * FIRST_OPERAND, *(operand.dtype for operand in problem.operands)]
    return parameters([*dtypes, problem.accumulator, DType.int32])


def _score_and_slope(problem: AttentionProblem) -> Graph | None:
    if problem.score_mod is None:
        return None
    *arguments, _ = _arguments(problem)
    *_, slope = pull_back(problem.score_mod, arguments, [constant(1, problem.accumulator)])
    return to_graph([*call(problem.score_mod, arguments), slope])


def _reads(tape: Tape, problem: AttentionProblem) -> list[tuple[View, list[Graph]]]:
    """Each array that goes into the scores and needs a gradient, with the `reads` of a Scatter."""
    *arguments, row = _arguments(problem)
    one, found = constant(1, problem.accumulator), []
    if tape.wants(problem.mask):
        positions = arguments[BATCH], arguments[HEAD], row, arguments[KEY]
        pairs = zip(positions, problem.mask.strides, strict=True)
        indices = [position if stride else constant(0, DType.int32) for position, stride in pairs]
        found.append((problem.mask.without_repeats(), [to_graph([one, *indices])]))
    if problem.score_mod is None:
        return found

    values = nodes_of(problem.score_mod, arguments)
    weights = gradients_of_nodes(problem.score_mod, values, [one])
    for operand, argument in zip(problem.operands, arguments[FIRST_OPERAND:], strict=False):
        if tape.wants(operand):
            reads = [
                to_graph([weight.to(problem.accumulator), *value.arguments[1:]])
                for value, weight in zip(values, weights, strict=True)
                if value.op == "lookup" and value.arguments[0] is argument
                if not weight.is_constant(0)
            ]
            found.append((operand, reads))
    return found
