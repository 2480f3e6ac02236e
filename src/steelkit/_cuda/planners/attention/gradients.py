"""Plans for an AttentionGradientProblem: a pass for dq, one for dk and dv, and two for Scatters."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from steelkit._arrays.view import View
from steelkit._cuda.hardware import Hardware
from steelkit._cuda.kernels.attention.gradients import Widths, attention_gradients
from steelkit._cuda.plan import Launch, Plan
from steelkit._cuda.planners.attention import arguments as shared
from steelkit._cuda.planners.attention import gradient_passes, hopper_gradients, scatters
from steelkit._cuda.planners.attention.arguments import ROW_AXES
from steelkit._cuda.planners.attention.gradient_passes import Pass
from steelkit._cuda.planners.folds.reduction import plan_reduction
from steelkit._cuda.planners.matrices import (
    LEAST_BLOCK,
    can_describe,
    in_fast_layout,
    padded_copy,
    pointer_matrices,
)
from steelkit._cuda.planners.operands import (
    divisor,
    dtype_names,
    extent,
    power_of_two_above,
    strided,
    vector_width,
)
from steelkit._expr.graph import identity_graph
from steelkit._integers import ceil_div
from steelkit._problems import AttentionGradientProblem, Fold, ReduceProblem

_MAX_HEAD_BYTES = 512  # of one row of a block
_SLICE_BYTES = 128  # of the depth in each step, if a head is deeper than that
_MAX_SUM_BYTES = 1024  # of one row of all results, which is half of its four threads' registers
_NOMINAL_ROWS = 128  # of a tile, for judging whether there are enough


@dataclass(frozen=True)
class _Tiling:
    rows: int
    keys: int
    widths: Widths
    warps: int
    stages: int


def plan_attention_gradients(plan: Plan, problem: AttentionGradientProblem) -> None:
    on_hopper = hopper_gradients.can_take(problem, plan.hardware)
    plan_pass = hopper_gradients.plan_pass if on_hopper else _plan_portable_pass
    problem = _in_fast_layouts(plan, problem, on_hopper)
    if problem.dq:
        plan_pass(plan, gradient_passes.by_queries(problem, (problem.dq,)))
    if problem.dk and problem.dv:
        _plan_keys(plan, problem, (problem.dk, problem.dv), plan_pass)
    if problem.scatters:
        _plan_scatters(plan, problem)


def _in_fast_layouts(
    plan: Plan, problem: AttentionGradientProblem, for_tma: bool
) -> AttentionGradientProblem:
    """With q, k, v and d_out row-major, as each is multiplied both ways round."""
    forward = problem.forward

    def by_rows(view: View, reuse: int) -> View:
        if for_tma:
            return view if can_describe(view, plan.hardware) else padded_copy(plan, view, True)
        columns = in_fast_layout(plan, view.transpose(), reuse, use_tma=False, column_major=True)
        return columns.transpose()

    q, d_out = (by_rows(view, forward.k.shape[2]) for view in (forward.q, problem.d_out))
    k, v = (by_rows(view, forward.q.shape[2] * forward.group) for view in (forward.k, forward.v))
    return replace(problem, forward=replace(forward, q=q, k=k, v=v), d_out=d_out)


def _plan_keys(
    plan: Plan,
    problem: AttentionGradientProblem,
    results: tuple[View, View],
    plan_pass: Callable[[Plan, Pass], None],
) -> None:
    """If there are too few tiles, a group's heads are split, and a reduction adds the splits."""
    group, accumulator = problem.forward.group, problem.forward.accumulator
    batch, key_heads, keys, _ = results[0].shape
    tiles = batch * key_heads * ceil_div(keys, _NOMINAL_ROWS)
    wanted = ceil_div(gradient_passes.least_tiles(plan.hardware), tiles)
    splits = next(count for count in range(min(wanted, group), group + 1) if group % count == 0)
    if splits == 1:
        plan_pass(plan, gradient_passes.by_keys(problem, results))
        return
    partials = [
        plan.allocate((batch, key_heads * splits, *x.shape[2:]), accumulator) for x in results
    ]
    plan_pass(plan, gradient_passes.by_keys(problem, tuple(partials)))
    for partial, result in zip(partials, results, strict=True):
        total = result.insert_axis(2, splits)
        terms = View.contiguous(partial.slot, accumulator, total.shape)
        fold = Fold.sum_of(identity_graph([accumulator]), result.dtype)
        plan_reduction(plan, ReduceProblem.arranged(fold, [terms], [total], total.shape, [2]))


def _plan_scatters(plan: Plan, problem: AttentionGradientProblem) -> None:
    sums = [scatters.plan_sums(plan, problem.forward, scatter) for scatter in problem.scatters]
    without_slope = gradient_passes.by_queries(replace(problem, score_and_slope=None), ())
    launch = _portable_launch(plan, without_slope)
    for finds_units in (True, False):
        arguments = launch.arguments | scatters.arguments(problem.forward, sums, finds_units)
        plan.launches.append(replace(launch, arguments=arguments))
    for each in sums:
        scatters.plan_conversion(plan, each)


def _plan_portable_pass(plan: Plan, each: Pass) -> None:
    plan.launches.append(_portable_launch(plan, each))


def _portable_launch(plan: Plan, each: Pass) -> Launch:
    arithmetic = shared.arithmetic(each.attention, plan.hardware)
    tiling = _choose_tiling(each, arithmetic.operand.itemsize, plan.hardware)
    widths = zip(each.results, tiling.widths.columns, strict=True)
    column_tiles = max((ceil_div(x.shape[3], columns) for x, columns in widths), default=1)
    arguments: dict[str, Any] = {
        **gradient_passes.common_arguments(plan, each, tiling.rows, tiling.keys),
        "own": tuple(map(pointer_matrices, each.own)),
        "swept": tuple(map(pointer_matrices, each.swept)),
        "results": tuple(strided(result, ROW_AXES, 1) for result in each.results),
        "scatters": (),
        "stacks": each.stacks,
        "stacks_together": each.stacks_together(tiling.rows, plan.hardware),
        "column_tiles": divisor(column_tiles),
        "result_depths": tuple(extent(x.shape[3], vector_width(x)) for x in each.results),
        "WIDTHS": tiling.widths,
        "ARITHMETIC": arithmetic,
        "FUNCTIONS": shared.functions(each.attention),
        "READS": (),
    }
    traits = f"{each.name}_{dtype_names(each.own + each.swept)}_{tiling.rows}x{tiling.keys}"
    programs = each.stacks * each.row_tiles(tiling.rows) * column_tiles
    return Launch(attention_gradients, traits, programs, arguments, tiling.warps, tiling.stages)


def _choose_tiling(each: Pass, itemsize: int, hardware: Hardware) -> _Tiling:
    heads = [max(power_of_two_above(view.shape[3]), LEAST_BLOCK) for view in each.swept]
    whole_depth = max(heads) * itemsize <= _MAX_HEAD_BYTES
    first, second = heads if whole_depth else (min(x, _SLICE_BYTES // itemsize) for x in heads)
    sum_bytes = each.attention.accumulator.itemsize
    widest = min(_MAX_HEAD_BYTES // itemsize, _MAX_SUM_BYTES // sum_bytes // (1 + each.mirrored))
    columns = tuple(min(head, widest) for head in heads[: len(each.results)])
    whole_columns = whole_depth and list(columns) == heads[: len(columns)]
    widths = Widths((first, second), whole_depth, columns, whole_columns)

    rows, keys, stages = (128, 64, 3) if itemsize == 2 else (64, 32, 2)
    if sum(columns) * sum_bytes > _MAX_SUM_BYTES // 2:
        keys //= 2
    if not each.results:
        rows = 64

    def shared_bytes() -> int:
        step = first + second + (0 if whole_columns else sum(columns))
        return (rows * (first + second) + stages * keys * step) * itemsize

    while shared_bytes() > hardware.shared_bytes - 2048:
        if stages > 2:
            stages -= 1
        elif rows > 2 * keys or keys == LEAST_BLOCK:
            rows //= 2
        else:
            keys //= 2
    return _Tiling(rows, keys, widths, 8 if rows == 128 else 4, stages)
