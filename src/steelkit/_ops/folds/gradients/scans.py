"""The gradient of a scan, which is a scan in the other direction.

With c[t] = combine(c[t-1], element[t]), the gradient of the carry obeys

    G[t] = (the gradient through output t) + (dc[t+1] / dc[t]).T @ G[t+1]

That is a scan of affine maps, whose epilogue turns G[t] into the gradients of the inputs. It is one
pass, and reads c from the outputs where they hold it. The first and the last step each lack a
neighbour, and are elementwise passes over one slice.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from steelkit._ir.dtypes import DType
from steelkit._ir.expr.arrays import as_function, in_memory_order, read
from steelkit._ir.expr.derivatives import has_gate, pull_back
from steelkit._ir.expr.expressions import (
    Expression,
    call,
    constant,
    meanings,
    parameters,
    times,
    to_graph,
)
from steelkit._ir.problems import Fold, MapProblem, Problem, ScanProblem
from steelkit._ir.view import AnyOperand, Operand, View
from steelkit._ops.folds.gradients.affine import AffineMaps, Matrix, Vector, transform
from steelkit._ops.folds.gradients.operators import (
    carries_of,
    in_pairs,
    temporaries_like,
    with_ties_decided,
)
from steelkit._ops.folds.running_products import for_gradients
from steelkit._ops.tape.tape import Tape, write
from steelkit._runtime.builder import Builder

_MONOMIAL = ("input", "constant", "multiply", "negative")


class _Steps(NamedTuple):
    """Unlike a range, it may hold Sizes."""

    start: int
    length: int

    def moved(self, distance: int) -> "_Steps":
        return _Steps(self.start + distance, self.length)


_FIRST = _Steps(0, 1)


def simplify_scan(builder: Builder, problem: ScanProblem) -> list[Problem]:
    """Problems with the same outputs, in which scans are inclusive and have no operands."""
    problem = for_gradients(in_pairs(problem))
    problem = replace(problem, fold=with_ties_decided(problem.fold))
    if problem.operands:
        carries = temporaries_like(builder, problem.outputs[0], problem.fold.carry)
        bare = replace(problem, fold=problem.fold.to_carries(), outputs=carries, operands=())
        inputs = [*carries, *problem.operands]
        epilogue = MapProblem.arranged(problem.fold.epilogue, inputs, problem.outputs)
        return [*simplify_scan(builder, bare), epilogue]
    return [problem] if problem.inclusive else _as_inclusive(problem)


def _as_inclusive(problem: ScanProblem) -> list[Problem]:
    """The first outputs come from the seed, and the rest from all inputs but the last."""
    first, rest = _FIRST, _Steps(1, problem.length - 1)
    initial = _steps(problem, problem.initial, first)
    seed = call(problem.seed, parameters([operand.dtype for operand in initial]))
    function = to_graph(call(problem.fold.epilogue, seed))
    start = MapProblem.arranged(function, initial, _steps(problem, problem.outputs, first))
    if rest.length == 0:
        return [start]
    inputs = _steps(problem, problem.inputs, rest.moved(-1))
    initial = _steps(problem, problem.initial, rest)
    outputs = _steps(problem, problem.outputs, rest)
    inclusive = replace(problem, inputs=inputs, initial=initial, outputs=outputs, inclusive=True)
    return [start, inclusive]


def _steps(
    problem: ScanProblem, operands: Sequence[AnyOperand], steps: _Steps
) -> tuple[AnyOperand, ...]:
    """A slice of each. Steps count in the scan's own direction."""
    start = problem.length - steps.start - steps.length if problem.reverse else steps.start
    return tuple(operand.narrow(-1, start, steps.length) for operand in operands)  # type: ignore[misc]


def _units(fold: Fold) -> list[Vector]:
    """For each part of the carry, the gradient that is 1 there and 0 elsewhere."""
    parts = range(len(fold.carry))
    return [[constant(i == j, fold.carry[i]) for i in parts] for j in parts]


def _with_rounded_outputs(tape: Tape, problem: ScanProblem, carries: Sequence[View]) -> list[View]:
    """The carries, as factors of the inputs' gradients.

    Where each slope is a plain product, as in a linear recurrence, an output in bfloat16 will do:
    it has float32's range, and costs a term one rounding that neither compounds nor cancels. That
    saves scanning the inputs again.
    """
    fold, found, epilogue = problem.fold, list(carries), problem.fold.epilogue
    both = parameters(fold.carry * 2)
    slopes = [x for unit in _units(fold) for x in pull_back(fold.combine, both, unit)[len(found) :]]
    if all(node.op in _MONOMIAL for node in to_graph(slopes).nodes):
        for position, output in zip(epilogue.outputs, problem.outputs, strict=True):
            rounded = epilogue.giving([position]).nodes
            steps = [(node.op, node.dtype) for node in rounded]
            if steps == [("input", DType.float32), ("cast", DType.bfloat16)]:
                found[int(rounded[0].value)] = tape.value(output)
    return found


class _Backward:
    """The formulas of the backward pass, for any range of steps."""

    def __init__(self, tape: Tape, problem: ScanProblem) -> None:
        self.problem, self.fold = problem, problem.fold
        self._inputs = [*map(tape.value, problem.inputs)]
        self._carries = carries_of(tape, problem)
        self._factors = _with_rounded_outputs(tape, problem, self._carries)
        self._gradients = [tape.is_reached(x) and tape.gradient(x) for x in problem.outputs]
        self.is_gated = tape.is_gated or any(map(has_gate, (self.fold.epilogue, self.fold.combine)))
        self.multiply = times if self.is_gated else operator.mul
        like = problem.outputs[0]
        self.targets = {
            number: tape.target(operand, like)
            for number, operand in enumerate(problem.inputs)
            if tape.wants(operand)
        }

    def read(self, operands: Sequence[Operand], steps: _Steps) -> list[Expression]:
        return [*map(read, _steps(self.problem, operands, steps))]

    def through_outputs(self, steps: _Steps) -> Vector:
        pairs = zip(self._gradients, self.fold.epilogue.output_dtypes, strict=True)
        gradients = [self.read([x], steps)[0] if x else constant(0, dtype) for x, dtype in pairs]
        carries = self.read(self._carries, steps)
        return pull_back(self.fold.epilogue, carries, gradients, self.is_gated)

    def from_next(self, steps: _Steps) -> Matrix:
        """What takes G[t+1] to its share of G[t]."""
        carry, later = self.read(self._carries, steps), steps.moved(1)
        columns = [self.through_combine(carry, later, unit)[0] for unit in _units(self.fold)]
        return [*zip(*columns, strict=True)]

    def through_combine(
        self, before: Vector, steps: _Steps, gradient: Vector
    ) -> tuple[Vector, Vector]:
        """The gradients of the carry `before` some steps, and of their elements."""
        elements = call(self.fold.prologue, self.read(self._inputs, steps))
        found = pull_back(self.fold.combine, [*before, *elements], gradient, self.is_gated)
        return found[: len(before)], found[len(before) :]

    def of_later_inputs(self, steps: _Steps, gradient: Vector) -> list[tuple[View, Expression]]:
        """From G, for steps that are not the first."""
        before = self.read(self._factors, steps.moved(-1))
        before = [value.widened() for value in before]
        return self.of_inputs(steps, self.through_combine(before, steps, gradient)[1])

    def of_inputs(self, steps: _Steps, of_elements: Vector) -> list[tuple[View, Expression]]:
        inputs = self.read(self._inputs, steps)
        found = pull_back(self.fold.prologue, inputs, of_elements, self.is_gated)
        targets = _steps(self.problem, [*self.targets.values()], steps)
        return [(x, found[number]) for number, x in zip(self.targets, targets, strict=True)]


def pull_back_scan(tape: Tape, problem: ScanProblem) -> None:
    backward, length = _Backward(tape, problem), problem.length
    first, last = _FIRST, _Steps(length - 1, 1)
    gradient = backward.through_outputs(last)
    if length > 1:
        write(tape.builder, backward.of_later_inputs(last, gradient))
        if length > 2:
            gradient = _scan_between(tape, backward, gradient)
        matrix, offset = backward.from_next(first), backward.through_outputs(first)
        gradient = transform(matrix, gradient, offset, backward.multiply)

    # The identity is left out: an operator need not be differentiable there.
    if problem.initial:
        initial = _steps(problem, problem.initial, first)
        values = tape.read(initial)
        of_seed, gradient = backward.through_combine(call(problem.seed, values), first, gradient)
        tape.add(initial, pull_back(problem.seed, values, of_seed, backward.is_gated))
    write(tape.builder, backward.of_inputs(first, gradient))
    tape.is_gated = backward.is_gated


def _scan_between(tape: Tape, backward: _Backward, at_last: Vector) -> Vector:
    """State the scan of all steps but the first and the last. Returns G[1]."""
    problem = backward.problem
    steps = _Steps(1, problem.length - 2)
    matrix, offset = backward.from_next(steps), backward.through_outputs(steps)
    maps = AffineMaps(matrix, offset, backward.multiply)
    carry = parameters(maps.carry)
    gradient = maps.offset(carry)
    stores = [(x, value.to(x.dtype)) for x, value in backward.of_later_inputs(steps, gradient)]
    if not maps.live:
        write(tape.builder, stores)
        return gradient

    def holder(part: Expression) -> View:
        """Often G is an input's gradient, and is stored anyway."""
        if all(value is not part for _, value in stores):
            stores.append((tape.builder.temporary_like(shaped, part.dtype), part))
        return next(target for target, value in stores if value is part)

    [shaped] = _steps(problem, problem.outputs[:1], steps)
    holders = [holder(part) for part in carry[: len(maps.live)]]
    outputs, values = zip(*stores, strict=True)
    operands = in_memory_order([x for x in meanings(values) if not isinstance(x, int)])
    epilogue = to_graph(values, [*range(len(carry)), *operands])
    prologue, inputs = as_function(maps.pack(matrix, offset))
    seed, initial = as_function(maps.starting_at(at_last))
    initial = tuple(operand.broadcast_to(shaped.shape) for operand in initial)
    fold = Fold(prologue, maps.combine, maps.identity, epilogue)
    scan = ScanProblem(fold, inputs, outputs, seed, initial, not problem.reverse, True, operands)
    tape.emit(scan.arranged(shaped.rank - 1))
    at_second = steps.length - 1 if problem.reverse else 0
    return maps.offset([read(view.narrow(-1, at_second, 1)) for view in holders])
