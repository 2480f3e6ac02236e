"""Plans for an AttentionGradientProblem: how it is cut into tasks, and a launch for each turn.

The problem alone fixes the cuts, and so the order of every sum.
"""

import math
from collections.abc import Sequence

from steelkit._backends.cpu import elementwise
from steelkit._backends.cpu.attention import decoding_planner, tile_kinds
from steelkit._backends.cpu.attention.gradients import attention_gradients
from steelkit._backends.cpu.attention.scatters import Destination
from steelkit._backends.cpu.attention.score_functions import Functions, context_of
from steelkit._backends.cpu.attention.strips import KEY_TILE, Setting
from steelkit._backends.cpu.plan import ENOUGH_ITEMS, FMAS_FOR_EACH_READ, MIN_TASK_WORK, Plan
from steelkit._backends.cpu.simd.target import Target
from steelkit._integers import ceil_div
from steelkit._ir.expr.graph import identity_graph
from steelkit._ir.problems import AttentionGradientProblem, AttentionProblem, MapProblem
from steelkit._ir.view import Shape

_FEW_TASKS = 8
_MIN_STRIPS_IN_PART = 2
# Each turn stages the rows again, which for a part of this many keys adds about 2% to the time.
_KEYS_IN_PART = 1024


def add_to(plan: Plan, problem: AttentionGradientProblem) -> None:
    forward, setting = problem.forward, _setting(problem.forward, plan.target)
    (batch, key_heads, keys, _), dtype = forward.k.shape, setting.dtype
    rows = forward.q.shape[2] * forward.group
    destinations = [Destination(scatter, forward) for scatter in problem.scatters]
    grid = _grid(forward, ceil_div(rows, setting.strip_rows), destinations)
    kinds = None
    if forward.has_mask:
        kinds = tile_kinds.add_to(plan, forward, setting.strip_rows, KEY_TILE)
    opened = tuple(destination.open(plan, grid) for destination in destinations)
    outputs = problem.dq, problem.dk, problem.dv
    sums = tuple(x and (x if x.dtype is dtype else plan.temporary(x.shape, dtype)) for x in outputs)

    items, parts = math.prod(grid), grid[-1]
    fmas = batch * key_heads * rows * keys * (3 * setting.depth + 2 * setting.value_depth)
    for turn in range(parts):
        launch = attention_gradients(
            items,
            ceil_div(MIN_TASK_WORK * FMAS_FOR_EACH_READ * items * parts, fmas),
            grid,
            turn,
            (batch, key_heads, rows, keys, forward.group),
            forward.band,
            forward.scale,
            (forward.q, problem.d_out, forward.row_max, forward.log_sum, problem.baseline),
            (forward.k, forward.v, kinds),
            forward.mask,
            context_of(forward),
            sums,
            opened,
            functions=Functions(forward.mask_function, problem.score_and_slope),
            reads=tuple(scatter.reads for scatter in problem.scatters),
            setting=setting,
            was_decoded=decoding_planner.suits(forward, plan.target),
        )
        plan.launches.append(launch)

    for total, output in zip(sums, outputs, strict=True):
        if total and output and total is not output:
            rounding = MapProblem.arranged(identity_graph([dtype]), [total], [output])
            elementwise.add_to(plan, rounding)
    for destination, (flat, *_) in zip(destinations, opened, strict=True):
        destination.close(plan, flat)


def _setting(problem: AttentionProblem, target: Target) -> Setting:
    """A strip's rows are the inner axis of two products, so it takes more of narrower vectors."""
    tile = (8, 2) if target.vector_bytes == 64 else (4, 4 if target.vector_registers >= 32 else 3)
    dtype = problem.accumulator
    return Setting(dtype, target.lanes(dtype), problem.q.shape[3], problem.v.shape[3], *tile)


def _grid(problem: AttentionProblem, strips: int, destinations: Sequence[Destination]) -> Shape:
    """Into how many tasks the batches, the key heads, and the scores of each are cut."""
    grid, sizes = [1, 1, 1], problem.k.shape

    def cut(axis: int, tasks: int) -> None:
        for destination in destinations:
            tasks = destination.limit(tasks, axis, grid)
        grid[axis] = max(tasks, 1)

    takes_copies = [not all(each.is_shared[axis] for each in destinations) for axis in (0, 1)]
    for axis in sorted((0, 1), key=takes_copies.__getitem__):
        enough = ceil_div(ENOUGH_ITEMS, math.prod(grid))
        cut(axis, min(sizes[axis], enough) if takes_copies[axis] else sizes[axis])
    reach = min(sizes[2], problem.band[1] - problem.band[0] + 1)
    cut(2, min(_parts(math.prod(grid), reach), strips // _MIN_STRIPS_IN_PART))
    return tuple(grid)


def _parts(tasks: int, keys: int) -> int:
    """For rows that can see so many keys. The fewer the tasks, the more a part may cost."""
    if tasks >= _FEW_TASKS:
        return min(keys // _KEYS_IN_PART, ceil_div(ENOUGH_ITEMS, tasks))
    return max(
        min(2 * keys // _KEYS_IN_PART, ceil_div(ENOUGH_ITEMS, tasks)),
        min(4 * keys // _KEYS_IN_PART, ceil_div(_FEW_TASKS, tasks)),
    )
