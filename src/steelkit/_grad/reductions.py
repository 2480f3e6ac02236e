"""The gradients of reductions and of softmax.

Under a sum, an extremum or logaddexp, an element's share follows from itself and the total. Any
other reduction is differentiated as the last step of a scan, which is right for every operator:
a product, for one, needs no division.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace

from steelkit._arrays.view import View, only_views
from steelkit._dtypes import DType
from steelkit._expr.composites import logaddexp
from steelkit._expr.derivatives import pull_back
from steelkit._expr.expressions import Expression, apply, call, parameters, to_graph, where
from steelkit._expr.graph import Graph
from steelkit._grad.folds import (
    carries_of,
    combines_by,
    in_log_space,
    is_extremum,
    new_carries,
    with_ties_decided,
)
from steelkit._grad.tape import Tape, read, write_sum
from steelkit._ops import monoids
from steelkit._ops.draft import Draft
from steelkit._ops.folds import specialise_monoid
from steelkit._problems import (
    Fold,
    MapProblem,
    NormaliseProblem,
    Problem,
    ReduceProblem,
    ScanProblem,
)


def simplify_reduction(draft: Draft, problem: ReduceProblem) -> list[Problem]:
    """Problems with the same outputs, for which there are rules."""
    problem = in_log_space(draft, problem)
    fold = problem.fold
    if combines_by(fold, operator.add) or combines_by(fold, logaddexp):
        return [problem]
    if is_extremum(fold) and all(node.op in ("input", "cast") for node in fold.prologue.nodes):
        return [problem]

    # Stored, since two kernels might round one prologue differently, and an extremum is found by
    # equality. Being row-major, these also have their reduced axes as one.
    shape = (*problem.kept_shape, *problem.reduced_shape)
    elements = tuple(draft.temporary(shape, dtype) for dtype in fold.carry)
    prologue = MapProblem.arranged(fold.prologue, problem.inputs, elements)
    if is_extremum(fold):
        return [prologue, replace(problem, fold=fold.from_carries(), inputs=elements)]
    length = math.prod(problem.reduced_shape)
    flat = tuple(View.contiguous(x.slot, x.dtype, (*problem.kept_shape, length)) for x in elements)
    carries = new_carries(draft, fold, flat[0])
    bare = with_ties_decided(fold).from_carries().to_carries()
    scan = ScanProblem(bare, flat, carries, fold.identity, (), reverse=False, inclusive=True)
    totals = [carry.narrow(-1, length - 1, 1) for carry in carries]
    outputs = [x.with_axes([*x.axes()[: problem.kept_rank], (1, 0)]) for x in problem.outputs]
    return [prologue, scan, MapProblem.arranged(fold.epilogue, totals, outputs)]


def pull_back_reduction(tape: Tape, problem: ReduceProblem) -> None:
    fold, inputs = problem.fold, tape.read(problem.inputs)
    carries = carries_of(tape, problem)
    totals, elements = [*map(read, carries)], call(fold.prologue, inputs)
    shares = pull_back(fold.epilogue, totals, tape.read_gradients(problem.outputs))
    if combines_by(fold, logaddexp):
        shares = [*map(_by_exponential, shares, elements, totals)]
    elif not combines_by(fold, operator.add):
        shares = [_among_ties(tape, *each) for each in zip(shares, elements, carries, strict=True)]
    tape.add(problem.inputs, pull_back(fold.prologue, inputs, shares))


def _by_exponential(gradient: Expression, element: Expression, total: Expression) -> Expression:
    return gradient * where(element.equals(-math.inf), 0, apply("exp", element - total))


def _among_ties(tape: Tape, gradient: Expression, element: Expression, total: View) -> Expression:
    wins = element.equals(read(total)).to(element.dtype)
    count = tape.draft.temporary_like(total.without_repeats(), total.dtype)
    write_sum(tape.draft, count.broadcast_to(total.shape), wins)
    return wins * (gradient / read(count.broadcast_to(total.shape)))


def simplify_normalise(draft: Draft, problem: NormaliseProblem) -> Sequence[Problem]:
    first = problem.inputs[0]
    if problem.fold == specialise_monoid(monoids.softmax_normaliser(first.dtype), [first]):
        return [problem]
    reduction, elementwise = problem.in_two_passes(draft.temporary)
    return [*simplify_reduction(draft, reduction), elementwise]


def pull_back_softmax(tape: Tape, problem: NormaliseProblem) -> None:
    [x], [out] = only_views(problem.inputs), problem.outputs
    inputs, target = (tape.value(out), tape.gradient(out)), tape.target(x)
    fold, function = softmax_gradient(out.dtype, inputs[1].dtype, target.dtype)
    tape.state(NormaliseProblem(fold, function, inputs, (target,), problem.kept_rank))


def softmax_gradient(out: DType, gradient: DType, target: DType) -> tuple[Fold, Graph]:
    """y * (g - sum(g * y)), as the fold and the function of a NormaliseProblem."""
    wide = out.widened
    y, g, mean = (each.to(wide) for each in parameters([out, gradient, wide]))
    return Fold.sum_of(to_graph([g * y]), wide), to_graph([(y * (g - mean)).to(target)])
