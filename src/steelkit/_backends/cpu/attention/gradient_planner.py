"""Plans an AttentionGradientProblem: its tasks, and a launch for each step of the ring.

The tasks depend on the Problem alone, and so does the order of every sum.
"""

import math
from collections.abc import Sequence

from steelkit._backends.cpu import elementwise
from steelkit._backends.cpu.attention import block_mask, forward_planner, sequences
from steelkit._backends.cpu.attention.gradients import attention_gradients
from steelkit._backends.cpu.attention.scatters import Destination
from steelkit._backends.cpu.attention.score_matrix import ScoreMatrix
from steelkit._backends.cpu.attention.traits import Functions, Traits
from steelkit._backends.cpu.plan import ENOUGH_ITEMS, FMAS_FOR_EACH_READ, MIN_TASK_WORK, Plan
from steelkit._backends.simd.target import Target
from steelkit._integers import ceil_div
from steelkit._ir.expr.graph import identity_graph
from steelkit._ir.problems import AttentionGradientProblem, AttentionProblem, MapProblem, Sequences
from steelkit._ir.view import Shape, View, only_views
from steelkit._sizes import at_least, at_most

_FEW_TASKS = 8
_MIN_STRIPS_IN_PART = 2
# Each launch stages the rows again. For a part of this many keys, that adds about 2% to the time.
_KEYS_IN_PART = 1024


def add_to(plan: Plan, problem: AttentionGradientProblem) -> None:
    forward, traits = problem.forward, _traits(problem.forward, plan.hardware)
    batch, key_heads, dtype = forward.batch, forward.k.shape[1], traits.dtype
    queries, keys = forward.mean_lengths
    rows, few = (
        queries * forward.group,
        forward_planner.most_decoded_queries(forward, plan.hardware),
    )
    was_decoded = forward.q.shape[2] <= few or (None if forward.query_bounds and few > 0 else False)
    was_decoded = False if forward.is_invariant else was_decoded  # in the order of `decode`
    destinations = [Destination(scatter, forward) for scatter in problem.scatters]
    grid = _grid(forward, ceil_div(rows, traits.strip_rows), destinations)
    table = sequences.add_table(plan, forward, traits.strip_rows)
    tile_kinds = block_mask.add_to(plan, forward, table, traits.strip_rows)
    accumulators = tuple(destination.open(plan, grid) for destination in destinations)
    outputs = problem.dq, problem.dk, problem.dv
    sums = tuple(x and (x if x.dtype is dtype else plan.temporary(x.shape, dtype)) for x in outputs)
    if forward.sequences:
        _clear_rows_of_no_sequence(plan, forward.sequences, *sums)

    items, parts = math.prod(grid), grid[-1]
    fmas = batch * key_heads * rows * keys * (3 * traits.head_dim + 2 * traits.value_dim)
    for ring_step in range(parts):
        launch = attention_gradients(
            items,
            ceil_div(MIN_TASK_WORK * FMAS_FOR_EACH_READ * items * parts, fmas),
            grid,
            ring_step,
            (batch, key_heads),
            ScoreMatrix.arguments(forward, table),
            forward.scale,
            (forward.q, problem.d_out, forward.row_max, forward.log_sum, problem.delta),
            (forward.k, forward.v, tile_kinds),
            sums,
            accumulators,
            functions=Functions.of(forward)._replace(score_mod=problem.score_and_slope),
            reads=tuple(scatter.reads for scatter in problem.scatters),
            traits=traits,
            was_decoded=was_decoded,
        )
        plan.launches.append(launch)

    for total, output in zip(sums, outputs, strict=True):
        if total and output and total is not output:
            rounding = MapProblem.arranged(identity_graph([dtype]), [total], [output])
            elementwise.add_to(plan, rounding)
    for destination, (flat, *_) in zip(destinations, accumulators, strict=True):
        destination.close(plan, flat)


def _clear_rows_of_no_sequence(
    plan: Plan, given: Sequences, dq: View | None, *of_keys: View | None
) -> None:
    sequences.add_filling(plan, given.query_bounds, dq, 0.0)
    for gradient in only_views(of_keys):
        if given.key_lengths:  # which leave gaps between the sequences too
            elementwise.add_to(plan, MapProblem.zeros(gradient))
        else:
            sequences.add_filling(plan, given.key_bounds, gradient, 0.0)


def _traits(problem: AttentionProblem, target: Target) -> Traits:
    """Two products sum over a strip's rows, so a strip has more vectors if they are narrow."""
    tile = (8, 2) if target.vector_bytes == 64 else (4, 4 if target.vector_registers >= 32 else 3)
    return Traits.of(problem, target, *tile)


def _grid(problem: AttentionProblem, strips: int, destinations: Sequence[Destination]) -> Shape:
    """The number of tasks along the batch and along the key heads, and the number of parts."""
    grid, sizes = [1, 1, 1], (problem.batch, problem.k.shape[1], problem.mean_lengths[1])

    def cut(axis: int, tasks: int) -> None:
        for destination in destinations:
            tasks = destination.limit(tasks, axis, grid)
        grid[axis] = at_least(tasks, 1)

    needs_copies = [not all(each.is_shared[axis] for each in destinations) for axis in (0, 1)]
    for axis in sorted((0, 1), key=needs_copies.__getitem__):
        enough = ceil_div(ENOUGH_ITEMS, math.prod(grid))
        cut(axis, at_most(sizes[axis], enough) if needs_copies[axis] else sizes[axis])
    seen = at_most(sizes[2], problem.diagonals[1] - problem.diagonals[0] + 1)
    cut(2, at_most(_parts(math.prod(grid), seen), strips // _MIN_STRIPS_IN_PART))
    return tuple(grid)


def _parts(tasks: int, keys: int) -> int:
    """For rows that see at most `keys`. With few other tasks, small parts are worth their cost."""
    if tasks >= _FEW_TASKS:
        return at_most(keys // _KEYS_IN_PART, ceil_div(ENOUGH_ITEMS, tasks))
    return at_least(
        at_most(2 * keys // _KEYS_IN_PART, ceil_div(ENOUGH_ITEMS, tasks)),
        at_most(4 * keys // _KEYS_IN_PART, ceil_div(_FEW_TASKS, tasks)),
    )
