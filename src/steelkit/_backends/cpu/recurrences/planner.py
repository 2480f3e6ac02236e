"""Plans for a RecurrenceProblem: which kernel, and how many columns an item takes."""

import math
from dataclasses import replace

from steelkit import _invariance
from steelkit._backends.cpu import elementwise
from steelkit._backends.cpu.elements import vector_width
from steelkit._backends.cpu.folds import reduce_planner
from steelkit._backends.cpu.plan import Plan, work_of_element
from steelkit._backends.cpu.recurrences.delta_chunk import Sizes
from steelkit._backends.cpu.recurrences.delta_rule import delta_rule
from steelkit._backends.cpu.recurrences.kernel import Traits, recurrence
from steelkit._integers import ceil_div, tile_side
from steelkit._ir.problems import DeltaRule, RecurrenceProblem
from steelkit._ir.problems.recurrences import CHUNK, COLUMNS, ROW, TIME, in_order, varies_along_row
from steelkit._ir.view import Layout, Operand, View

_MOST_WIDTH = 32
_STATE_BYTES = 16 << 10  # of an item with two vectors, which leaves room in L1
_FEWEST_ITEMS = 16  # that have two vectors each
_LEAST_CAPACITY = 16
_MOST_CHUNKED_SIDE = 256  # of a state, three of which should stay in L2


def add_to(plan: Plan, given: RecurrenceProblem) -> None:
    if given.forward:
        add_to(plan, given.forward)
    *_, columns, _, length = given.shape
    capacity = 1 if length == 1 else tile_side(length, _LEAST_CAPACITY, 1 << 30)
    rule = _rule_for_chunks(given)
    width = columns if rule else _width(plan, given, capacity)
    problem, partials = given.with_partials(plan.temporary, width)
    for each in partials.before:
        elementwise.add_to(plan, each)
    if rule:
        moved = dict(zip(given.sums, problem.sums, strict=True))
        gradients = tuple(x and moved.get(x, x) for x in rule.gradients)
        _add_in_chunks(plan, problem, replace(rule, gradients=gradients))
    else:
        _add_in_steps(plan, problem, capacity, width)
    for last_pass in partials.after:
        reduce_planner.add_to(plan, last_pass)


def _rule_for_chunks(problem: RecurrenceProblem) -> DeltaRule | None:
    """If it has one decay for each head, the columns are a value's, and the sizes suit."""
    (*outer, columns, steps, length), rule = problem.shape, problem.delta_rule
    sequences = math.prod(outer[x] for x in problem.sequence_axes)
    if rule is None or (not _invariance.is_on() and steps < CHUNK * sequences):
        return None
    q, k, v, gamma, *others = rule.inputs
    if not (v and v.strides[COLUMNS]) or any(
        x and x.strides[COLUMNS] for x in (q, k, gamma, *others)
    ):
        return None
    are_suited = all(size % CHUNK == 0 and size <= _MOST_CHUNKED_SIDE for size in (columns, length))
    return rule if are_suited and not (gamma and varies_along_row(gamma)) else None


def _add_in_chunks(plan: Plan, problem: RecurrenceProblem, rule: DeltaRule) -> None:
    *outer, columns, steps, length = problem.shape

    def along(view: View | None, axis: int | None) -> View | None:
        """With the outer axes, time, and perhaps one more."""
        kept = [*range(len(outer)), TIME, *([] if axis is None else [axis])]
        return view and view.with_axes([view.axes()[at] for at in kept])

    axes, items = (ROW, ROW, COLUMNS, None, None, None), math.prod(outer)
    launch = delta_rule(
        items,
        1,
        tuple(outer),
        steps,
        _ends(problem),
        tuple(map(along, rule.inputs, axes)),
        along(rule.out, COLUMNS),
        tuple(map(along, rule.gradients, axes)) or None,
        in_order(problem.checkpoints, ROW, TIME, COLUMNS),
        problem.sequences,
        sizes=Sizes(problem.state_dtypes[0], int(length), int(columns)),
        seed=problem.seed,
    )
    plan.launches.append(launch)


def _add_in_steps(plan: Plan, problem: RecurrenceProblem, capacity: int, width: int) -> None:
    *outer, columns, steps, length = problem.shape
    groups = problem.final, problem.inputs, problem.results, problem.sums
    traits = Traits(
        *(problem.step, problem.seed, problem.replay, problem.reverse),
        *(width, bool(columns % width), capacity),
        *(tuple(map(varies_along_row, group)) for group in groups),
    )
    grid = *outer, ceil_div(columns, width)
    items = math.prod(grid)
    launch = recurrence(
        items,
        plan.grain(items, width * steps * length * work_of_element(problem.step)),
        grid,
        (columns, steps, length),
        _ends(problem),
        tuple(in_order(group, ROW, TIME, COLUMNS) for group in groups[1:3]),
        in_order(problem.checkpoints, ROW, TIME, COLUMNS),
        problem.sums,
        problem.sequences,
        traits=traits,
    )
    plan.launches.append(launch)


def _width(plan: Plan, problem: RecurrenceProblem, capacity: int) -> int:
    """Two vectors hide the latency of a sum along a row. It sets the order of the `sums`, so it
    does not depend on the cores.
    """
    *outer, columns, _, _ = problem.shape
    lanes = vector_width(plan.hardware, problem.state_dtypes)
    state_bytes = 2 * lanes * capacity * sum(dtype.itemsize for dtype in problem.state_dtypes)
    are_many = math.prod(outer) * (columns // (2 * lanes)) >= _FEWEST_ITEMS
    most = 2 * lanes if are_many and state_bytes <= _STATE_BYTES else lanes
    return tile_side(columns, 1, min(most, _MOST_WIDTH))


def _ends(problem: RecurrenceProblem) -> tuple[tuple[Operand, ...], ...]:
    return tuple(tuple(map(_without_time, group)) for group in (problem.initial, problem.final))


def _without_time(operand: Operand) -> Operand:
    if not isinstance(operand, Layout):
        return operand
    *outer, columns, _, row = operand.axes()
    return operand.with_axes([*outer, row, columns])
