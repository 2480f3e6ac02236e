"""The gradients of reductions.

Where each part of the carry is a sum, an extremum or logaddexp, an element's share follows from
itself and the total. Any other reduction is differentiated as the last step of a scan, which is
right for every operator: a product, for one, needs no division.
"""

import math

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.arrays import read
from steelkit._ir.expr.composites import logaddexp, maximum, minimum
from steelkit._ir.expr.derivatives import among_ties
from steelkit._ir.expr.expressions import (
    Expression,
    apply,
    call,
    times,
    where,
)
from steelkit._ir.problems import (
    MapProblem,
    Problem,
    ReduceProblem,
    ScanProblem,
)
from steelkit._ir.view import View, only_views
from steelkit._ops.folds.gradients.operators import (
    carries_of,
    in_log_space,
    operators_of,
    temporaries_like,
    with_ties_decided,
)
from steelkit._ops.folds.running_products import for_gradients
from steelkit._ops.tape.tape import Tape, write_sum
from steelkit._runtime.builder import Builder


def simplify_reduction(builder: Builder, problem: ReduceProblem) -> list[Problem]:
    """Problems with the same outputs, for which there are rules."""
    problem = in_log_space(builder, problem)
    fold = problem.fold
    operators = operators_of(fold)
    has_rule = all(found or not x.is_float for found, x in zip(operators, fold.carry, strict=True))
    # Two kernels might round one prologue differently, and a weight compares it with the total.
    weighed = [
        at for at, found in zip(fold.prologue.outputs, operators, strict=True) if found in _WEIGHTS
    ]
    if has_rule and all(x.op in ("input", "cast") for x in fold.prologue.giving(weighed).nodes):
        return [problem]
    if not has_rule and len(problem.reduced_shape) == 1:
        return _as_scan(builder, problem)

    # Being row-major, the stored elements have their reduced axes as one.
    shape = (*problem.kept_shape, *problem.reduced_shape)
    elements = tuple(builder.temporary(shape, dtype) for dtype in fold.carry)
    prologue = MapProblem.arranged(fold.prologue, problem.inputs, elements)
    flat = (*problem.kept_shape, problem.length)
    rest = problem.second_pass(tuple(View.contiguous(x.slot, x.dtype, flat) for x in elements))
    return [prologue, *simplify_reduction(builder, rest)]


def _as_scan(builder: Builder, problem: ReduceProblem) -> list[Problem]:
    problem = for_gradients(problem)
    fold, length = with_ties_decided(problem.fold), problem.length
    spanning = (x for x in only_views(problem.inputs) if not x.broadcast_axes)
    like = next(spanning, None) or View.contiguous(0, DType.bool, problem.outputs[0].shape)
    carries = temporaries_like(builder, like, fold.carry)
    scan = ScanProblem(fold.to_carries(), problem.inputs, carries, fold.identity, (), False, True)
    totals = [carry.narrow(-1, length - 1, 1) for carry in carries]
    epilogue = MapProblem.arranged(
        fold.epilogue, totals, [x.narrow(-1, 0, 1) for x in problem.outputs]
    )
    return [scan.arranged(problem.kept_rank), epilogue]


def pull_back_reduction(tape: Tape, problem: ReduceProblem) -> None:
    fold, inputs = problem.fold, tape.read(problem.inputs)
    carries = carries_of(tape, problem)
    totals, elements = [*map(read, carries)], call(fold.prologue, inputs)
    shares = tape.pull_back(fold.epilogue, totals, tape.read_gradients(problem.outputs))
    for part, found in enumerate(operators_of(fold)):
        if found in _WEIGHTS:
            weight = _WEIGHTS[found](elements[part], totals[part])
            shares[part] = _shared_out(tape, shares[part], weight, carries[part])
            tape.is_gated = True
    tape.add(problem.inputs, tape.pull_back(fold.prologue, inputs, shares))


def _by_exponential(element: Expression, total: Expression) -> Expression:
    """Their sum is 1 only as far as the total is exact, and a huge one has lost its logarithm."""
    is_infinite = element.equals(total) & (abs(total) >= math.inf)
    return where(is_infinite, (total > 0).to(total.dtype), apply("exp", element - total))


_WEIGHTS = {logaddexp: _by_exponential, maximum: among_ties, minimum: among_ties}


def _shared_out(tape: Tape, gradient: Expression, weight: Expression, total: View) -> Expression:
    """In proportion to the weights of the elements that went into `total`."""
    [whole] = temporaries_like(tape.builder, total, [total.dtype])
    write_sum(tape.builder, whole, weight)
    return times(weight, gradient / read(whole))
