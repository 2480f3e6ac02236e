"""What the rules of reductions and scans share: telling operators apart, and finding carries."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from steelkit._ir.dtypes import DType
from steelkit._ir.expr import expressions
from steelkit._ir.expr.composites import add_exponentials, logaddexp, maximum, minimum, where
from steelkit._ir.expr.expressions import (
    Expression,
    apply,
    call,
    constant,
    parameters,
    parameters_of,
    to_graph,
)
from steelkit._ir.expr.trace import flatten, structure_of, trace
from steelkit._ir.expr.typing import Type, specialise
from steelkit._ir.problems import Fold, ReduceProblem, ScanProblem
from steelkit._ir.view import View
from steelkit._ops.folds import monoids
from steelkit._ops.folds.carries import type_monoid
from steelkit._ops.folds.recoding import Carry, recoded
from steelkit._ops.tape.tape import Tape
from steelkit._runtime.builder import Builder

Operator: TypeAlias = Callable[[Any, Any], Any]


def _applied(function: Operator, x: Any, y: Any) -> list[Expression]:
    """A combine that is written for Symbols, on two Expressions or on two tuples of them."""
    dtypes = [part.dtype for part in flatten([x])]
    traced = trace(function, (structure_of(x),) * 2)
    return call(specialise(traced, [*map(Type, dtypes)] * 2, dtypes), flatten([x, y]))


@functools.lru_cache(maxsize=256)  # calls on DTensors ask each time
def operators_of(fold: Fold) -> tuple[Operator | None, ...]:
    """For each part that is a float and combined by itself: add, maximum, minimum or logaddexp."""
    count = len(fold.carry)
    x, y = parameters(fold.carry), parameters(fold.carry, count)

    def find(combined: Expression, x: Expression, y: Expression) -> Operator | None:
        graph = to_graph([combined])
        for known in (operator.add, maximum, minimum, logaddexp) if x.dtype.is_float else ():
            if any(graph == to_graph(_applied(known, *pair)) for pair in ((x, y), (y, x))):
                return known
        return None

    return tuple(map(find, call(fold.combine, [*x, *y]), x, y))


def combines_by(fold: Fold, *operators: Operator) -> bool:
    """Whether each part is combined by one of these."""
    return all(found in operators for found in operators_of(fold))


def is_extremum(fold: Fold) -> bool:
    return combines_by(fold, maximum, minimum)


def _later_if_greater(earlier: Any, later: Any) -> Any:
    return where((later >= earlier) | (later != later), later, earlier)


def _later_if_less(earlier: Any, later: Any) -> Any:
    return where((later <= earlier) | (later != later), later, earlier)


def with_ties_decided(fold: Fold) -> Fold:
    """The same values, from a combine that takes one side at a tie, as its derivative then does.

    As in PyTorch's cummax, the later of equal elements, or of NaNs, gets the whole gradient.
    """
    count = len(fold.carry)
    x, y = tuple(parameters(fold.carry)), tuple(parameters(fold.carry, count))
    combined = call(fold.combine, [*x, *y])
    is_pair = count == 2 and all(dtype.is_float for dtype in fold.carry)
    if is_pair and to_graph(combined) == to_graph(_applied(add_exponentials, x, y)):
        peak, total = call(fold.prologue, parameters_of(fold.prologue))
        prologue = to_graph([_weightless_if_empty(peak), total])
        smooth = to_graph(_applied(monoids.add_exponentials_smoothly, x, y))
        return replace(fold, prologue=prologue, combine=smooth)
    for part, found in enumerate(operators_of(fold)):
        if found in (maximum, minimum):
            choice = _later_if_greater if found is maximum else _later_if_less
            [combined[part]] = _applied(choice, x[part], y[part])
    return replace(fold, combine=to_graph(combined))


def _weightless_if_empty(peak: Expression) -> Expression:
    """A -inf gets no gradient, even where it is the greatest."""
    return expressions.where(peak.equals(-math.inf), -math.inf, peak)


def in_log_space(builder: Builder, problem: ReduceProblem) -> ReduceProblem:
    """With logaddexp in place of logsumexp's (peak, total) pairs, so the carry is the result."""
    inputs, stored = problem.inputs, problem.outputs[0].dtype
    if len(inputs) != 1 or not inputs[0].dtype.is_float:
        return problem
    built_in = monoids.log_add_exp(builder.library, inputs[0].dtype, stored)
    if problem.fold != type_monoid(built_in, inputs, builder.library).fold:
        return problem
    fold = type_monoid(monoids.in_logarithms(stored), inputs, builder.library).fold
    return replace(problem, fold=fold)


def in_pairs(problem: ScanProblem) -> ScanProblem:
    """The other way. Beside a huge peak, a rounded logarithm has lost the number of its terms."""
    fold, count = problem.fold, len(problem.fold.carry)
    parts = [part for part, found in enumerate(operators_of(fold)) if found is logaddexp]

    def encode(carry: Carry) -> Carry:
        peaks = (_weightless_if_empty(x) if at in parts else x for at, x in enumerate(carry))
        return [*peaks, *(constant(1, fold.carry[part]) for part in parts)]

    def combine(x: Carry, y: Carry) -> Carry:
        found, totals = call(fold.combine, [*decode(x), *decode(y)]), []
        for part, x_total, y_total in zip(parts, x[count:], y[count:], strict=True):
            pairs = (x[part], x_total), (y[part], y_total)
            found[part], total = _applied(monoids.add_exponentials_smoothly, *pairs)
            totals.append(total)
        return [*found, *totals]

    def decode(carry: Carry) -> Carry:
        found = list(carry[:count])
        for part, total in zip(parts, carry[count:], strict=True):
            found[part] += apply("log", total)
        return found

    return recoded(problem, encode, combine, decode) if parts else problem


def temporaries_like(builder: Builder, like: View, dtypes: Sequence[DType]) -> tuple[View, ...]:
    """An array for each dtype, broadcast where `like` is."""
    distinct = like.without_repeats()
    return tuple(builder.temporary_like(distinct, x).broadcast_to(like.shape) for x in dtypes)


def carries_of(tape: Tape, problem: ReduceProblem | ScanProblem) -> Sequence[View]:
    """The carry from which the outputs were made. What no output holds is computed again."""
    epilogue = problem.fold.epilogue
    computed = temporaries_like(tape.builder, problem.outputs[0], problem.fold.carry)
    inputs = tuple(map(tape.value, problem.inputs))
    again = replace(problem, fold=problem.fold.to_carries(), inputs=inputs, outputs=computed)
    if isinstance(again, ScanProblem):
        again = replace(again, initial=tuple(map(tape.value, again.initial)))
    tape.emit(again)
    carries = list(computed)
    for position, output in zip(epilogue.outputs, problem.outputs, strict=True):
        if epilogue.nodes[position].op == "input":
            carries[int(epilogue.nodes[position].value)] = tape.value(output)
    return carries
