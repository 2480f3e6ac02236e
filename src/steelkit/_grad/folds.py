"""What the rules of reductions and scans share: telling operators apart, and finding carries."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from steelkit._arrays.view import View
from steelkit._expr.composites import logaddexp, maximum, minimum, where
from steelkit._expr.expressions import apply, call, constant
from steelkit._expr.graph import Graph
from steelkit._expr.trace import trace
from steelkit._expr.typing import Type, specialise
from steelkit._grad.tape import Tape
from steelkit._ops import monoids
from steelkit._ops.carries import specialise_monoid
from steelkit._ops.draft import Draft
from steelkit._ops.recoding import Carry, recoded
from steelkit._problems import Fold, ReduceProblem, ScanProblem


def _combine(fold: Fold, function: Callable[[Any, Any], Any]) -> Graph:
    """The Graph of a function of two whole carries."""
    parts = len(fold.carry)
    return specialise(trace(function, (parts, parts)), [*map(Type, fold.carry)] * 2, fold.carry)


def _partwise(operator: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda earlier, later: tuple(map(operator, earlier, later))


def _is_on_floats(fold: Fold) -> bool:
    return all(dtype.is_float for dtype in fold.carry)


@functools.lru_cache(maxsize=256)  # calls on DTensors ask each time
def combines_by(fold: Fold, operator: Callable[[Any, Any], Any]) -> bool:
    """Whether the combine applies this operator to each part."""
    return _is_on_floats(fold) and fold.combine == _combine(fold, _partwise(operator))


def is_extremum(fold: Fold) -> bool:
    return combines_by(fold, maximum) or combines_by(fold, minimum)


def _later_if_greater(earlier: Any, later: Any) -> Any:
    return where((later >= earlier) | (later != later), later, earlier)


def _later_if_less(earlier: Any, later: Any) -> Any:
    return where((later <= earlier) | (later != later), later, earlier)


def with_ties_decided(fold: Fold) -> Fold:
    """The same values, from a combine that takes one side at a tie, as its derivative then does.

    As in PyTorch's cummax, the later of equal elements, or of NaNs, gets the whole gradient.
    """
    for extremum, choice in ((maximum, _later_if_greater), (minimum, _later_if_less)):
        if combines_by(fold, extremum):
            return replace(fold, combine=_combine(fold, _partwise(choice)))
    is_pair = len(fold.carry) == 2 and _is_on_floats(fold)
    if is_pair and fold.combine == _combine(fold, monoids.add_exponentials):
        return replace(fold, combine=_combine(fold, monoids.add_exponentials_smoothly))
    return fold


def in_log_space(draft: Draft, problem: ReduceProblem) -> ReduceProblem:
    """With logaddexp in place of logsumexp's (peak, total) pairs, so the carry is the result."""
    inputs, stored = problem.inputs, problem.outputs[0].dtype
    if len(inputs) != 1 or not inputs[0].dtype.is_float:
        return problem
    built_in = monoids.log_add_exp(draft.library, inputs[0].dtype, stored)
    if problem.fold != specialise_monoid(built_in, inputs):
        return problem
    return replace(problem, fold=specialise_monoid(monoids.in_logarithms(stored), inputs))


def in_pairs(problem: ScanProblem) -> ScanProblem:
    """The other way. Beside a huge peak, a rounded logarithm has lost the number of its terms."""
    if not combines_by(problem.fold, logaddexp):
        return problem
    count = len(problem.fold.carry)

    def encode(peaks: Carry) -> Carry:
        return [*peaks, *(constant(1, peak.dtype) for peak in peaks)]

    def combine(x: Carry, y: Carry) -> Carry:
        sums = []
        for part, dtype in enumerate(problem.fold.carry):
            add = specialise(
                trace(monoids.add_exponentials_smoothly, (2, 2)), [Type(dtype)] * 4, [dtype] * 2
            )
            sums.append(call(add, [*x[part::count], *y[part::count]]))
        return [*(peak for peak, _ in sums), *(total for _, total in sums)]

    def decode(carry: Carry) -> Carry:
        return [carry[part] + apply("log", carry[count + part]) for part in range(count)]

    return recoded(problem, encode, combine, decode)


def new_carries(draft: Draft, fold: Fold, like: View) -> tuple[View, ...]:
    """An array for each part, broadcast where `like` is."""
    distinct = like.without_repeats()
    return tuple(draft.temporary_like(distinct, x).broadcast_to(like.shape) for x in fold.carry)


def carries_of(tape: Tape, problem: ReduceProblem | ScanProblem) -> Sequence[View]:
    """The carry from which the outputs were made. What no output holds is computed again."""
    epilogue = problem.fold.epilogue
    computed = new_carries(tape.draft, problem.fold, problem.outputs[0])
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
