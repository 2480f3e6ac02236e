"""What the rules of reductions and scans share: telling operators apart, and finding carries."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from steelkit._arrays.view import View
from steelkit._expr.composites import logaddexp
from steelkit._expr.graph import Graph
from steelkit._expr.trace import trace
from steelkit._expr.typing import Type, specialise
from steelkit._grad.tape import Tape
from steelkit._ops import monoids
from steelkit._ops.draft import Draft
from steelkit._ops.folds import specialise_monoid, trace_monoid
from steelkit._problems import Fold, ReduceProblem, ScanProblem

Folding = TypeVar("Folding", ReduceProblem, ScanProblem)


def partwise(fold: Fold, operator: Callable[[Any, Any], Any]) -> Graph:
    """The combine that applies an operator to each part of the carry."""
    parts = len(fold.carry)
    traced = trace(lambda earlier, later: tuple(map(operator, earlier, later)), (parts, parts))
    return specialise(traced, [*map(Type, fold.carry)] * 2, fold.carry)


def combines_by(fold: Fold, operator: Callable[[Any, Any], Any]) -> bool:
    return all(dtype.is_float for dtype in fold.carry) and fold.combine == partwise(fold, operator)


def in_log_space(draft: Draft, problem: Folding) -> Folding:
    """With logaddexp in place of logsumexp's (peak, total) pairs, so the carry is the result."""
    inputs = problem.inputs
    if len(inputs) != 1:
        return problem
    stored = problem.outputs[0].dtype
    built_in = monoids.log_add_exp(draft.library, inputs[0].dtype, stored)
    if not inputs[0].dtype.is_float or problem.fold != specialise_monoid(built_in, inputs):
        return problem
    monoid = trace_monoid("built-in", None, logaddexp, -math.inf, dtype=stored)
    fold = specialise_monoid(monoid, inputs)
    if isinstance(problem, ScanProblem):
        # A seed is the identity or one element, so its peak is its logarithm.
        return replace(problem, fold=fold, seed=problem.seed.giving(problem.seed.outputs[:1]))
    return replace(problem, fold=fold)


def new_carries(draft: Draft, fold: Fold, like: View) -> tuple[View, ...]:
    """An array for each part, broadcast where `like` is."""
    distinct = like.without_repeats()
    return tuple(draft.temporary_like(distinct, x).broadcast_to(like.shape) for x in fold.carry)


def carries_of(tape: Tape, problem: Folding) -> Sequence[View]:
    """The carry from which the outputs were made. What no output holds is computed again."""
    epilogue, computed = (
        problem.fold.epilogue,
        new_carries(tape.draft, problem.fold, problem.outputs[0]),
    )
    inputs = tuple(map(tape.value, problem.inputs))
    again = replace(problem, fold=problem.fold.to_carries(), inputs=inputs, outputs=computed)
    if isinstance(again, ScanProblem):
        again = replace(again, initial=tuple(map(tape.value, again.initial)))
    tape.state(again)
    carries = list(computed)
    for position, output in zip(epilogue.outputs, problem.outputs, strict=True):
        if epilogue.nodes[position].op == "input":
            carries[int(epilogue.nodes[position].value)] = tape.value(output)
    return carries
